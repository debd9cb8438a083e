"""What a model is to the rest of streamq: weights with roles, a config, and a family's types."""
