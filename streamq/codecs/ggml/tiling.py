"""Lets kernels that take only whole tiles work on any number of blocks."""

from collections.abc import Iterator

import numpy as np

from streamq.containers.dtypes import Bytes


def whole_tiles(
    source: Bytes, out: Bytes, blocks: int, tile: int
) -> Iterator[tuple[int, Bytes, Bytes]]:
    """Each run's first block, source and output. A run of under `tile` blocks is a padded copy."""
    if not blocks:
        return
    source_size, out_size = source.size // blocks, out.size // blocks
    whole = blocks - blocks % tile
    if whole:
        yield 0, source[: whole * source_size], out[: whole * out_size]
    if rest := blocks - whole:
        padded, result = (np.zeros(tile * size, np.uint8) for size in (source_size, out_size))
        padded[: rest * source_size] = source[whole * source_size :]
        yield whole, padded, result
        out[whole * out_size :] = result[: rest * out_size]
