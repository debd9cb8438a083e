"""Importance from the weights alone: a few probe tokens go through the model, layer by layer."""
