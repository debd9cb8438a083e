"""The two ways to hold an output: a runtime's own files, or a zarr store."""
