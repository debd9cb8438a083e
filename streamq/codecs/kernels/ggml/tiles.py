"""Moves tiles between memory and rows: values on one side, packed blocks on the other."""

from typing import Any

from numba import float32, types, uint16, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.constants import BF16, F16, F32
from streamq.codecs.kernels.floats import widen
from streamq.codecs.kernels.ggml.geometry import CHUNK, LANES, TILE_ROWS, Geometry
from streamq.codecs.kernels.ggml.lanes import ROW, bits_row, gather, scatter
from streamq.codecs.kernels.simd import bitcast, convert, splat, store

GEOMETRY = types.NamedUniTuple(types.int64, len(Geometry._fields), Geometry)
MOVES = types.Array(types.uint32, 2, "C", readonly=True)

TILE_BYTES = TILE_ROWS * ROW
WORD_BYTES = 64 * ROW  # Room for blocks of 256 bytes.


@inlined
def read_values(source: Any, index: int, block: int, kind: int, tile: Any) -> None:
    """The blocks that start at value `index`, as rows of float32."""
    if kind == F32:
        for at in range(0, block, 4):
            words = gather(source, 4 * (index + at), 4 * block)
            for i in range(4):
                store(tile, ROW * (at + i), words[i])
        return
    for at in range(0, block, 8):
        words = gather(source, 2 * (index + at), 2 * block)
        for i in range(4):
            if kind == BF16:
                even, odd = (
                    bitcast(words[i] << 16, float32),
                    bitcast(words[i] & 0xFFFF0000, float32),
                )
            else:
                even = widen(convert(words[i], uint16), F16)
                odd = widen(convert(words[i] >> 16, uint16), F16)
            store(tile, ROW * (at + 2 * i), even)
            store(tile, ROW * (at + 2 * i + 1), odd)


@inlined
def write_rows(tile: Any, first: int, out: Any, offset: int, stride: int) -> None:
    """Four rows become a chunk of each block."""
    a, b = bits_row(tile, first), bits_row(tile, first + 1)
    scatter(out, offset, stride, (a, b, bits_row(tile, first + 2), bits_row(tile, first + 3)))


@inlined
def _move_bits(source: Any, target: Any, moves: Any) -> None:
    """Build each row of `target` from bits of `source`, as `bit_moves` lists them."""
    bits = splat(0, uint32, LANES)
    for n in range(moves.shape[0]):
        moved = bits_row(source, moves[n, 0]) >> moves[n, 1] << moves[n, 2]
        # Masking what came before starts a new row without a branch.
        bits = (bits & moves[n, 4]) | (moved & moves[n, 3])
        store(target, ROW * moves[n, 5], bits)


@inlined
def write_blocks(fields: Any, words: Any, moves: Any, out: Any, offset: int, size: int) -> None:
    _move_bits(fields, words, moves)
    chunks = (size + CHUNK - 1) // CHUNK
    # Chunks line up with the block's end. The second overwrites what the first has too much.
    for chunk in range(chunks):
        write_rows(words, 4 * chunk, out, offset + max(size - CHUNK * (chunks - chunk), 0), size)


@inlined
def read_blocks(packed: Any, offset: int, size: int, moves: Any, words: Any, fields: Any) -> None:
    chunks = (size + CHUNK - 1) // CHUNK
    for chunk in range(chunks):
        rows = gather(packed, offset + max(size - CHUNK * (chunks - chunk), 0), size)
        for i in range(4):
            store(words, ROW * (4 * chunk + i), rows[i])
    _move_bits(words, fields, moves)
