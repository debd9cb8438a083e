"""The decoder of every block type."""

from typing import Any

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, specialized
from streamq.codecs.kernels.ggml.geometry import CENTERED, LANES, MICROSCALED, NONLINEAR, OFFSET
from streamq.codecs.kernels.ggml.grids import centered_grid, microscaled_grid, offset_grid
from streamq.codecs.kernels.ggml.lanes import ROW, bits_row
from streamq.codecs.kernels.ggml.levels import e2m1_level, nonlinear_level, uniform_level
from streamq.codecs.kernels.ggml.tiles import (
    GEOMETRY,
    MOVES,
    TILE_BYTES,
    WORD_BYTES,
    read_blocks,
    write_rows,
)
from streamq.codecs.kernels.simd import scratch, store

_QUAD_BYTES = 4 * ROW
_FAMILIES = {
    CENTERED: (centered_grid, uniform_level),
    OFFSET: (offset_grid, uniform_level),
    NONLINEAR: (centered_grid, nonlinear_level),
    MICROSCALED: (microscaled_grid, e2m1_level),
}


@specialized(READ, WRITE, GEOMETRY, MOVES)
def block_decoder(family: int) -> Kernel:
    """The kernel takes whole tiles, and writes float32."""
    stored_grid, level_of = _FAMILIES[family]

    def decode(packed: Any, out: Any, geometry: Any, moves: Any) -> None:
        tile, words, values = scratch(TILE_BYTES), scratch(WORD_BYTES), scratch(_QUAD_BYTES)
        block, size, group_words = geometry.block, geometry.block_bytes, geometry.group // 4
        for number in range(packed.size // (LANES * size)):
            read_blocks(packed, number * LANES * size, size, moves, words, tile)
            for group in range(block // geometry.group):
                scale, offset = stored_grid(tile, group, geometry)
                for word in range(group * group_words, (group + 1) * group_words):
                    codes = bits_row(tile, word)
                    for byte in range(4):
                        level = level_of(codes >> (8 * byte), geometry)
                        store(values, ROW * byte, level * scale + offset)
                    write_rows(values, 0, out, 4 * (number * LANES * block + 4 * word), 4 * block)

    return decode
