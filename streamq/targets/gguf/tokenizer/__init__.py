"""A model's tokenizer files, as the `tokenizer.*` keys of a GGUF file."""
