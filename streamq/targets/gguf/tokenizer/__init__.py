"""A model's tokenizer files, as the `tokenizer.*` keys of a GGUF file."""

from streamq.targets.gguf.tokenizer.metadata import tokenizer_metadata

__all__ = ["tokenizer_metadata"]
