"""A source as it is stored: its files, shards, tensors and packings."""
