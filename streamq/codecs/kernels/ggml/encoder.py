"""The encoder of every block type: read a tile, search for grids, round to codes, pack."""

from typing import Any

from numba import float32, float64, types, uint32

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, inlined, specialized
from streamq.codecs.kernels.constants import F32
from streamq.codecs.kernels.ggml.centered_search import choose_centered
from streamq.codecs.kernels.ggml.geometry import (
    CENTERED,
    LANES,
    MICROSCALED,
    NONLINEAR,
    OFFSET,
    SearchPlan,
)
from streamq.codecs.kernels.ggml.grids import (
    centered_grid,
    microscaled_grid,
    offset_grid,
    reciprocal,
)
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.ggml.levels import nearest_e2m1, nearest_nonlinear, nearest_uniform
from streamq.codecs.kernels.ggml.microscaled_search import choose_microscaled
from streamq.codecs.kernels.ggml.offset_search import choose_offset
from streamq.codecs.kernels.ggml.tiles import (
    GEOMETRY,
    MOVES,
    TILE_BYTES,
    WORD_BYTES,
    read_values,
    write_blocks,
)
from streamq.codecs.kernels.simd import (
    convert,
    fold_sum,
    lane,
    load,
    multiply_add,
    prefetch,
    scratch,
    splat,
    store,
)

_CACHE_LINE = 64
_FOUR_ROWS = 4 * LANES
_PLAN = types.NamedTuple((types.int64, types.float64, types.boolean), SearchPlan)
_TRIALS = types.UniTuple(types.Array(types.float32, 2, "C"), 2)

_FAMILIES = {
    CENTERED: (choose_centered, centered_grid, nearest_uniform),
    OFFSET: (choose_offset, offset_grid, nearest_uniform),
    NONLINEAR: (choose_centered, centered_grid, nearest_nonlinear),
    MICROSCALED: (choose_microscaled, microscaled_grid, nearest_e2m1),
}


@inlined
def _energy(tile: Any, rows: int) -> Any:
    """A pass of its own, since the loop that makes codes has no registers to spare."""
    sums = splat(0.0, float32, _FOUR_ROWS)
    for at in range(0, rows, 4):
        values = load(tile, ROW * at, float32, _FOUR_ROWS)
        sums = multiply_add(values, values, sums)
    return fold_sum(sums, LANES)


@specialized(READ, WRITE, types.int64, READ, types.int64, GEOMETRY, MOVES, _PLAN, _TRIALS)
def block_encoder(family: int) -> Kernel:
    """The kernel takes whole tiles, and returns the sums of squared errors and squared values.

    `importance` is float32: a row's entries, then a tile's worth more as they repeat. The source
    starts at value `start` of a tensor.
    """
    choose, stored_grid, nearest = _FAMILIES[family]

    def encode(
        source: Any,
        out: Any,
        kind: int,
        importance: Any,
        start: int,
        geometry: Any,
        moves: Any,
        plan: Any,
        trials: Any,
    ) -> tuple[float, float]:
        tile, weights, words = scratch(TILE_BYTES), scratch(TILE_BYTES), scratch(WORD_BYTES)
        block, size, group_words = geometry.block, geometry.block_bytes, geometry.group // 4
        row_bytes = LANES * (4 if kind == F32 else 2)
        total_error = total_energy = splat(0.0, float64, LANES)
        for number in range(out.size // (LANES * size)):
            index = number * LANES * block
            for line in range(0, LANES * size, _CACHE_LINE):
                prefetch(out, number * LANES * size + line)
            read_values(source, index, block, kind, tile)
            total_energy = total_energy + convert(_energy(tile, block), float64)
            if plan.weighted:
                column = (start + index) % (importance.size // 4 - LANES * block)
                read_values(importance, column, block, F32, weights)
            choose(tile, weights, geometry, plan, trials, nearest)

            # Codes come from the grids as they are stored, and take the place of the values.
            error, ahead = splat(0.0, float32, LANES), (number + 2) * block * row_bytes
            for group in range(block // geometry.group):
                scale, offset = stored_grid(tile, group, geometry)
                inverse = reciprocal(scale)
                for word in range(group * group_words, (group + 1) * group_words):
                    codes = splat(0, uint32, LANES)
                    for byte in range(4):
                        prefetch(source, ahead)
                        ahead += row_bytes
                        shifted = row(tile, 4 * word + byte) - offset
                        code, level = nearest(shifted, inverse, geometry)
                        codes = (codes >> 8) | (code << 24)
                        miss = multiply_add(level, scale * -1.0, shifted)
                        error = multiply_add(miss, miss, error)
                    store(tile, ROW * word, codes)
            total_error = total_error + convert(error, float64)
            write_blocks(tile, words, moves, out, number * LANES * size, size)
        return lane(fold_sum(total_error, 1), 0), lane(fold_sum(total_energy, 1), 0)

    return encode
