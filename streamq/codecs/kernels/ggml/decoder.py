"""The decoder of every block type."""

from typing import Any

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, specialized
from streamq.codecs.kernels.ggml.geometry import CENTERED, LANES, MICROSCALED, NONLINEAR, OFFSET
from streamq.codecs.kernels.ggml.grids import centered_grid, microscaled_grid, offset_grid
from streamq.codecs.kernels.ggml.lanes import ROW, bits_row
from streamq.codecs.kernels.ggml.levels import e2m1_level, nonlinear_level, uniform_level
from streamq.codecs.kernels.ggml.tiles import (
    FIELD_BYTES,
    GEOMETRY,
    MOVES,
    WORD_BYTES,
    read_blocks,
    write_rows,
)
from streamq.codecs.kernels.simd import scratch, store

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
        tile, words = scratch(FIELD_BYTES), scratch(WORD_BYTES)
        block, size = geometry.block, geometry.block_bytes
        for number in range(packed.size // (LANES * size)):
            read_blocks(packed, number * LANES * size, size, moves, words, tile)
            for group in range(block // geometry.group):
                scale, offset = stored_grid(tile, group, geometry)
                for at in range(group * geometry.group, (group + 1) * geometry.group):
                    store(tile, ROW * at, level_of(bits_row(tile, at), geometry) * scale + offset)
            for at in range(0, block, 4):
                write_rows(tile, at, out, 4 * (number * LANES * block + at), 4 * block)

    return decode
