"""Ordered rules that say which codec each weight gets."""
