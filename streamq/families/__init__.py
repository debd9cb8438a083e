"""One folder for each family, found by its name. registry.py says what a folder may hold."""
