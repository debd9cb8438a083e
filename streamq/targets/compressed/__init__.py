"""Checkpoints for transformers and vLLM, with the tensors of compressed-tensors."""
