"""Writes the points of ggml's codebooks, which are facts of the GGUF format, from its package.

python scripts/write_codebooks.py
"""

import json

import gguf
import numpy as np

from streamq.codecs.ggml.codebooks import CODEBOOKS, POINTS_FILE


def points_of(type_name: str) -> list[int]:
    """Each as the numbers of its levels, the first in the lowest bits."""
    kind, book = getattr(gguf.quants, type_name), CODEBOOKS[type_name]
    kind.init_grid()
    levels = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    return (levels << book.level_bits * np.arange(book.dimensions)).sum(axis=1).tolist()


if __name__ == "__main__":
    lines = (f'"{name}": {json.dumps(points_of(name))}' for name in CODEBOOKS if name != "IQ1_M")
    POINTS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
