"""One HTML page about a finished output, from its manifest alone."""
