"""What the searches share: a tile's values and importance in lanes, and the packing of codes."""

from typing import Any

from numba import float32, float64, uint16, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.constants import BF16, F16, F32
from streamq.codecs.kernels.floats import narrow
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.ggml.lanes import ROW, bits_row
from streamq.codecs.kernels.ggml.tiles import read_values, write_rows
from streamq.codecs.kernels.simd import (
    convert,
    fold_sum,
    lane,
    load,
    prefetch,
    splat,
    store,
)

TILE_BYTES = 128 * ROW  # Room for the largest group.
# No new grid reaches further, so that runtimes can decode it in the weights' dtype.
LARGEST = {BF16: 2.0**127, F16: 65504.0, F32: 2.0**127}


@inlined
def read_tile(source: Any, first: int, size: int, kind: int, values: Any) -> None:
    read_values(source, first * size, size, kind, values)
    length = LANES * size * (4 if kind == F32 else 2)
    for offset in range(0, length, 64):
        prefetch(source, (first // LANES + 1) * length + offset)


@inlined
def read_importance(table: Any, group: int, size: int, tile: Any) -> None:
    """`table` has a line for each place in a group, which runs a tile past the row's end."""
    line = table.size // size
    start = 4 * (group % (line // 4 - LANES))
    for n in range(size):
        store(tile, ROW * n, load(table, start + n * line, float32, LANES))


@inlined
def write_codes(codes: Any, size: int, bits: int, packed: Any, first: int) -> None:
    """Pack the low bits of each row into each group's little-endian bit stream. Spoils `codes`."""
    words, filled, word = 0, 0, splat(0, uint32, LANES)
    for n in range(size):
        code = bits_row(codes, n) & ((1 << bits) - 1)
        word = word | (code << filled)
        filled += bits
        if filled >= 32:
            store(codes, ROW * words, word)
            words, filled = words + 1, filled - 32
            word = code >> (bits - filled)
    start = 4 * first * words
    if words >= 4:
        for n in range(0, words, 4):
            at = min(n, words - 4)
            write_rows(codes, at, packed, start + 4 * at, 4 * words)
        return
    for n in range(words):
        for group in range(LANES):
            own = load(codes, ROW * n + 4 * group, uint32, 1)
            store(packed, start + 4 * (group * words + n), own)


@inlined
def store_floats(data: Any, index: int, values: Any, kind: int) -> None:
    if kind == F32:
        store(data, 4 * index, values)
    else:
        store(data, 2 * index, convert(narrow(values, kind)[0], uint16))


@inlined
def total_of(squares: Any) -> Any:
    return lane(fold_sum(convert(squares, float64), 1), 0)
