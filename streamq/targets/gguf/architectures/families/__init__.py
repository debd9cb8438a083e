"""One data file for each family, and a module for those whose metadata needs logic."""
