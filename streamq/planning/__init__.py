"""Decides every codec and every output offset before a weight is read."""
