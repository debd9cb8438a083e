"""The GGUF target, for llama.cpp."""
