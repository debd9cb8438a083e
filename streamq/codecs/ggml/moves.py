"""Turns a layout into the table of bit moves that packs or unpacks a tile."""

import functools
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from streamq.codecs.ggml.layouts import Layout
from streamq.codecs.kernels.ggml.geometry import CHUNK, SUB_SCALES

_Place = tuple[int, int]  # A row, and a bit in it.


def _pieces(layout: Layout) -> Iterator[tuple[_Place, _Place, int]]:
    """Each run of bits: its place in a field, its place in a word, and its length."""
    size = layout.geometry.block_bytes
    gap = -size % CHUNK  # Chunks line up with the block's end, so the first is partly unused.
    for plane in layout.planes:
        per_byte = 8 // plane.bits
        for i in range(plane.fields):
            byte = plane.byte + plane.stride * (i // (plane.stride * per_byte)) + i % plane.stride
            bit = plane.first_bit + plane.bits * (i // plane.stride % per_byte)
            word, within = divmod(byte if byte < CHUNK - gap else byte + gap, 4)
            field, place = divmod(i, 4) if plane.first < SUB_SCALES else (i, 0)
            yield (
                (plane.first + field, 8 * place + plane.shift),
                (word, 8 * within + bit),
                plane.bits,
            )


@functools.cache
def bit_moves(layout: Layout, packing: bool) -> NDArray[np.uint32]:
    """Columns: source row, shift right, shift left, mask, mask of earlier bits, target row."""
    masks: Counter[tuple[int, int, int]] = Counter()  # Pieces that travel together are one move.
    for field, word, bits in _pieces(layout):
        (source, from_bit), (target, to_bit) = (field, word) if packing else (word, field)
        masks[target, source, to_bit - from_bit] += (2**bits - 1) << to_bit
    moves: list[tuple[int, ...]] = []
    for (target, source, shift), mask in sorted(masks.items()):
        earlier = 2**32 - 1 if moves and moves[-1][-1] == target else 0
        moves.append((source, max(-shift, 0), max(shift, 0), mask, earlier, target))
    return np.array(moves, np.uint32)
