"""The search of the integer codecs, from values and importance to packed codes in one call.

`trials.py` proposes a grid. It is kept if, measured in float32, it beats that of plain rounding.
"""

from typing import Any

from numba import float32, float64, int32, int64, types, uint8

from streamq.codecs.kernels.affine import mlx_grid, zero_point_grid
from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, inlined, specialized
from streamq.codecs.kernels.constants import BIASED, F32, PAIR_LINES, SYMMETRIC, ZERO_POINT
from streamq.codecs.kernels.floats import narrow
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.ggml.tiles import read_values
from streamq.codecs.kernels.search.importance import EVEN, ODD, fill_table
from streamq.codecs.kernels.search.tile import LARGEST, TILE_BYTES, store_floats, write_codes
from streamq.codecs.kernels.search.trials import PAIRS_BYTES, TRIALS_BYTES, best_grid
from streamq.codecs.kernels.simd import (
    ROUNDER,
    absolute,
    convert,
    fold_min,
    fold_sum,
    lane,
    load,
    multiply_add,
    prefetch,
    scratch,
    select,
    splat,
    store,
)
from streamq.codecs.kernels.vector_type import at_least, at_most, maximum, minimum

_STARTS = types.Array(types.float32, 2, "C", readonly=True)
_TINY = 2.0**-100  # Less may have lost digits to underflow, and has no safe inverse.


@inlined
def _survey(values: Any, size: int) -> Any:
    """The extremes, and the sum of squares. The sign of a zero is lost."""
    low = high = row(values, 0)
    some = others = splat(0.0, float32, LANES)
    for n in range(0, size, 4):
        a, b, c, d = row(values, n), row(values, n + 1), row(values, n + 2), row(values, n + 3)
        low = at_most(at_most(at_most(a, b), at_most(c, d)), low)
        high = at_least(at_least(at_least(a, b), at_least(c, d)), high)
        some = multiply_add(a, a, multiply_add(b, b, some))
        others = multiply_add(c, c, multiply_add(d, d, others))
    return low + 0.0, high + 0.0, some + others


@inlined
def _prepared(scale: Any, bias: Any, top: Any, grid: int) -> Any:
    one = splat(1.0, float32, LANES)
    if grid == BIASED:  # Its scales are never tiny.
        return scale, bias, one / scale, one, top
    boost = select(scale < _TINY, 2.0**64, one)
    return scale, bias, one / (scale * boost), boost, top


@inlined
def _nearest(value: Any, prepared: Any, kind: int, grid: int) -> Any:
    """The nearest code plus ROUNDER, and by how much it misses the value."""
    scale, bias, inverse, boost, top = prepared
    if grid == BIASED:
        origin, distance = splat(ROUNDER, float32, LANES), value - bias
        shifted = multiply_add(distance, inverse, origin)
    else:
        origin, distance = bias + ROUNDER, value
        shifted = multiply_add(value * boost, inverse, origin)
    shifted = at_most(at_least(shifted, ROUNDER), top + ROUNDER)
    if kind != F32:  # A code times a 16-bit float is exact.
        return shifted, multiply_add(shifted - origin, scale, distance * -1.0)
    kept = (shifted - origin) * scale
    return shifted, (kept + bias if grid == BIASED else kept) - value


@inlined
def _weighed(cost: Any, even: Any, odd: Any, lines: Any, pair: int) -> Any:
    table, at, line = lines
    start = at + pair * PAIR_LINES * line
    cost = multiply_add(even, load(table, start + EVEN * line, float32, LANES), cost)
    return multiply_add(odd, load(table, start + ODD * line, float32, LANES), cost)


@inlined
def _cost(
    values: Any, size: int, prepared: Any, lines: Any, ahead: Any, kind: int, grid: int
) -> Any:
    """The weighted error. This loop is long enough to hide the wait for the next tile."""
    source, start = ahead
    cost = splat(0.0, float32, LANES)
    for n in range(size // 2):
        prefetch(source, (start + 2 * LANES * n) * (4 if kind == F32 else 2))
        if kind == F32:
            prefetch(source, (start + 2 * LANES * n + LANES) * 4)
        even = _nearest(row(values, 2 * n), prepared, kind, grid)[1]
        odd = _nearest(row(values, 2 * n + 1), prepared, kind, grid)[1]
        cost = _weighed(cost, even * even, odd * odd, lines, n)
    return cost


@inlined
def _round(
    values: Any, size: int, prepared: Any, lines: Any, codes: Any, kind: int, grid: int
) -> Any:
    """Leaves two codes in the low bits of each word. Gives the weighted and the plain error."""
    cost = squares = splat(0.0, float32, LANES)
    levels = prepared[4] + 1.0
    for n in range(size // 2):
        shifted, even = _nearest(row(values, 2 * n), prepared, kind, grid)
        odd_shifted, odd = _nearest(row(values, 2 * n + 1), prepared, kind, grid)
        store(codes, ROW * n, multiply_add(odd_shifted - ROUNDER, levels, shifted))
        even, odd = even * even, odd * odd
        cost, squares = _weighed(cost, even, odd, lines, n), squares + (even + odd)
    return cost, squares


@specialized(READ, WRITE, WRITE, WRITE, READ, WRITE, int64, int64, _STARTS, int64, int64)
def integer_search(kind: int, grid: int) -> Kernel:
    """The kernel takes whole tiles, and returns what `rtn_encoder` does."""
    largest = LARGEST[kind]

    def search(
        source: Any,
        packed: Any,
        scales: Any,
        biases: Any,
        importance: Any,
        table: Any,
        skipped: int,
        size: int,
        starts: Any,
        refits: int,
        bits: int,
    ) -> tuple[float, float]:
        values, codes = scratch(TILE_BYTES), scratch(TILE_BYTES)
        rooms, plan = (scratch(PAIRS_BYTES), scratch(TRIALS_BYTES)), (size, bits, starts, refits)
        line, in_row = fill_table(importance, size, table, values), importance.size // (4 * size)
        zero, top_code = splat(0.0, float32, LANES), (1 << bits) - 1
        top, error = zero + top_code, splat(0.0, float64, LANES)
        energy = error
        for first in range(0, packed.size * 8 // (size * bits), LANES):
            read_values(source, first * size, size, kind, values)
            lines = table, (skipped + first) % in_row * 4, line
            low, high, squares = _survey(values, size)
            energy = energy + convert(squares, float64)
            if grid == BIASED:
                plain_scale, plain_bias = mlx_grid(low, high, top_code)
                plain_scale, plain_bias = narrow(plain_scale, kind)[1], narrow(plain_bias, kind)[1]
            else:
                _, plain_scale, plain_bias = zero_point_grid(low, high, top_code, kind, grid)
                low, high = minimum(low, 0.0), maximum(high, 0.0)
            if grid == SYMMETRIC:
                unit = maximum(high / (plain_bias - 1.0), (zero - low) / plain_bias)
                span = unit * -0.5, unit
            else:
                span = (low + high) * 0.5, (high - low) / top
            scale, bias = best_grid(values, span, lines, rooms, plan, kind, grid)

            plain, ahead = _prepared(plain_scale, plain_bias, top, grid), (first + LANES) * size
            to_beat = _cost(values, size, plain, lines, (source, ahead), kind, grid)
            reach = scale * top + absolute(bias) if grid == BIASED else scale * top
            wins = (scale > _TINY) & (reach < largest) & (to_beat > _TINY)
            for _ in range(2):  # Mostly the first is the last.
                scale, bias = select(wins, scale, plain_scale), select(wins, bias, plain_bias)
                prepared = _prepared(scale, bias, top, grid)
                cost, squares = _round(values, size, prepared, lines, codes, kind, grid)
                losses = select(wins, select(cost < to_beat, zero, -1.0), zero)
                if lane(fold_min(losses, 1), 0) == 0:
                    break
                wins = wins & (cost < to_beat)

            store_floats(scales, first, scale, kind)
            if grid == BIASED:
                store_floats(biases, first, bias, kind)
            elif grid == ZERO_POINT:
                store(biases, first, convert(convert(bias, int32), uint8))
            write_codes(codes, size // 2, 2 * bits, packed, first)
            error = error + convert(squares, float64)
        return lane(fold_sum(error, 1), 0), lane(fold_sum(energy, 1), 0)

    return search
