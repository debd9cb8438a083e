"""A checkpoint, seen as weights with roles."""
