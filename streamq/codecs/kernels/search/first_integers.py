"""The first search of the integer codecs, for jobs that began with it.

Each start lays a grid over the group, rounds, and fits the grid to those codes in closed form. The
best fit is refitted, rounded to the stored dtype, and kept if it beats the grid that came in.

A value's `place` is its distance from the group's center, in steps of a grid that just spans the
group. Sums of places and of misses stay near 1, so float32 serves at any magnitude and width.
"""

from typing import Any

from numba import float32, int32, int64, types, uint8

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, inlined, specialized
from streamq.codecs.kernels.constants import BIASED, SYMMETRIC, ZERO_POINT
from streamq.codecs.kernels.floats import load_run, narrow
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.search.tile import (
    LARGEST,
    TILE_BYTES,
    read_importance,
    read_tile,
    store_floats,
    total_of,
    write_codes,
)
from streamq.codecs.kernels.simd import (
    absolute,
    convert,
    load,
    multiply_add,
    round_to_even,
    scratch,
    select,
    splat,
    store,
)
from streamq.codecs.kernels.vector_type import maximum, minimum

_STARTS = types.Array(types.float32, 2, "C", readonly=True)
_INFINITY, _LEAST_NORMAL = float("inf"), 2.0**-126
_REFITS = 2
_PIN_SHARE = 1 / 3  # A value with this share of the weight starts on the grid; others, nearer it.


@inlined
def _survey(values: Any, weights: Any, size: int) -> Any:
    """The extremes, the sum of weights, the weighted mean, and the value of most weight."""
    low = high = pin = row(values, 0)
    total = moment = most = splat(0.0, float32, LANES)
    for n in range(size):
        value, weight = row(values, n), row(weights, n)
        low, high = minimum(value, low), maximum(value, high)
        total, moment = total + weight, multiply_add(weight, value, moment)
        pin, most = select(weight > most, value, pin), maximum(weight, most)
    return low, high, total, moment / total, pin


@inlined
def _miss_sums(places: Any, weights: Any, size: int, inverse: Any, origin: Any, top: Any) -> Any:
    """Round place * inverse + origin. Weighted sums of the misses, of miss * place, and squares."""
    plain = product = square = splat(0.0, float32, LANES)
    for n in range(size):
        place = row(places, n)
        exact = multiply_add(place, inverse, origin)
        miss = round_to_even(minimum(maximum(exact, 0.0), top)) - exact
        weighted = miss * row(weights, n)
        plain, product = plain + weighted, multiply_add(weighted, place, product)
        square = multiply_add(weighted, miss, square)
    return plain, product, square


@inlined
def _best_fit(
    places: Any, weights: Any, size: int, total: Any, marks: Any, starts: Any, top: Any, grid: int
) -> Any:
    """A grid's step in places, and the code of the center.

    `marks` are the places of the middle of the range, and of the value of most weight.
    """
    middle, pin = marks
    zero = spread = splat(0.0, float32, LANES)
    for n in range(size):
        spread = multiply_add(row(places, n) * row(places, n), row(weights, n), spread)
    one, middle_code = zero + 1.0, (top + 1.0) * 0.5
    per_total, per_spread = one / total, one / spread
    pull = minimum(per_total / _PIN_SHARE, 1.0)
    least, step, pivot = zero + _INFINITY, one, middle_code
    for n in range(len(starts) + _REFITS):
        if n >= len(starts):
            inverse, origin = one / step, pivot
        else:
            inverse = one * starts[n, 0]
            origin = top * 0.5 + starts[n, 1] - middle * inverse
            if grid == BIASED:
                at = multiply_add(pin, inverse, origin)
                origin = multiply_add(round_to_even(at) - at, pull, origin)
            elif grid == SYMMETRIC:
                origin = middle_code
            else:
                origin = round_to_even(minimum(maximum(origin, 0.0), top))
        plain, product, square = _miss_sums(places, weights, size, inverse, origin, top)
        # Regress the codes on the places: `rest` is what that line leaves unexplained. The
        # least-squares grid for these codes follows, with no large sums to cancel.
        turn = product * per_spread
        slope, rest = inverse + turn, square - turn * product
        if grid == BIASED:
            shift = plain * per_total
            origin, rest = origin + shift, rest - shift * plain
        share = spread / multiply_add(spread * slope, slope, rest)
        better = rest * share < least
        least = select(better, rest * share, least)
        step, pivot = select(better, slope * share, step), select(better, origin, pivot)
    return step, pivot


@inlined
def _nearest(steps: Any, scale: Any, bias: Any, top: Any, grid: int) -> Any:
    """The code nearest to so many steps from the bias or from zero, and its value."""
    if grid == BIASED:
        code = round_to_even(minimum(maximum(steps, 0.0), top))
        return code, code * scale + bias
    code = minimum(maximum(round_to_even(steps) + bias, 0.0), top)
    return code, (code - bias) * scale


@inlined
def _costs(tiles: Any, size: int, per_unit: Any, scale: Any, bias: Any, top: Any, grid: int) -> Any:
    """The errors of a stored grid, weighted by tempered importance and by importance as given."""
    values, weights, importance = tiles
    zero = tempered = given = splat(0.0, float32, LANES)
    base, inverse = bias if grid == BIASED else zero, (zero + 1.0) / scale
    for n in range(size):
        value = row(values, n)
        miss = (_nearest((value - base) * inverse, scale, bias, top, grid)[1] - value) * per_unit
        tempered = multiply_add(miss * miss, row(weights, n), tempered)
        given = multiply_add(miss * miss, row(importance, n), given)
    return tempered, given


@specialized(READ, WRITE, WRITE, WRITE, READ, READ, int64, int64, _STARTS, int64)
def integer_search(kind: int, grid: int) -> Kernel:
    """The kernel takes whole tiles and what `rtn_encoder` made of them.

    It returns the sum of squared errors.
    """
    largest = LARGEST[kind]

    def search(
        source: Any,
        packed: Any,
        scales: Any,
        biases: Any,
        given: Any,
        tempered: Any,
        skipped: int,
        size: int,
        starts: Any,
        bits: int,
    ) -> float:
        values, places = scratch(TILE_BYTES), scratch(TILE_BYTES)
        weights, importance = scratch(TILE_BYTES), scratch(TILE_BYTES)
        zero = splat(0.0, float32, LANES)
        one, top, error = zero + 1.0, zero + ((1 << bits) - 1), 0.0
        for first in range(0, packed.size * 8 // (size * bits), LANES):
            read_tile(source, first, size, kind, values)
            read_importance(given, skipped + first, size, importance)
            read_importance(tempered, skipped + first, size, weights)
            low, high, total, center, pin = _survey(values, weights, size)
            scale = load_run(scales, first, kind)
            if grid == BIASED:
                bias, unit = load_run(biases, first, kind), (high - low) / top
            elif grid == SYMMETRIC:
                bias, center = (top + 1.0) * 0.5, zero
                unit = maximum(high / (bias - 1.0), (zero - low) / bias)
            else:
                bias = convert(convert(load(biases, first, uint8, LANES), int32), float32)
                low, high, center = minimum(low, 0.0), maximum(high, 0.0), zero
                unit = (high - low) / top
            per_unit = one / unit
            for n in range(size):
                store(places, ROW * n, (row(values, n) - center) * per_unit)
            marks = ((low + high) * 0.5 - center) * per_unit, (pin - center) * per_unit
            step, pivot = _best_fit(places, weights, size, total, marks, starts, top, grid)

            new_scale, new_bias = narrow(step * unit, kind)[1], pivot
            reach = new_scale * top
            if grid == BIASED:
                new_bias = narrow(center - new_scale * pivot, kind)[1]
                reach = reach + absolute(new_bias)
            tiles = values, weights, importance
            old = _costs(tiles, size, per_unit, scale, bias, top, grid)
            new = _costs(tiles, size, per_unit, new_scale, new_bias, top, grid)
            # A scale too small to invert was not truly measured.
            sound = (minimum(absolute(scale), new_scale) > _LEAST_NORMAL) & (reach < largest)
            better = sound & (new[0] < old[0]) & (new[1] < old[1])
            scale, bias = select(better, new_scale, scale), select(better, new_bias, bias)

            store_floats(scales, first, scale, kind)
            if grid == BIASED:
                store_floats(biases, first, bias, kind)
            elif grid == ZERO_POINT:
                store(biases, first, convert(convert(bias, int32), uint8))
            base, squares = bias if grid == BIASED else zero, zero
            for n in range(size):
                value = row(values, n)
                code, kept = _nearest((value - base) / scale, scale, bias, top, grid)
                store(places, ROW * n, convert(code, int32))
                squares = multiply_add(kept - value, kept - value, squares)
            write_codes(places, size, bits, packed, first)
            error += total_of(squares)
        return error

    return search
