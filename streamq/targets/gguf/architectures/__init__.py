"""Maps a recognised model to llama.cpp's tensor names, layout and metadata."""

from streamq.targets.gguf.architectures.conversion import Converted, convert

__all__ = ["Converted", "convert"]
