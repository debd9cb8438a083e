"""One reader for each kind of recipe file."""
