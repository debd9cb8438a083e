"""One data file for each family, and a module for those that need logic."""
