"""Bytes only: file formats, and the places where files are kept."""
