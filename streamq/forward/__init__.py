"""A forward pass through transformers' own classes that holds one layer at a time."""
