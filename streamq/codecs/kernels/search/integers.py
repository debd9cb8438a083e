"""The search of the integer codecs.

Each start lays a grid over the group, rounds, and fits the grid to those codes in closed form. The
best fit is refitted, rounded to the stored dtype, and kept if it beats the grid that came in.
"""

from typing import Any

from numba import float32, int32, int64, types, uint8, uint16

from streamq.codecs.kernels.affine import BIASED, SYMMETRIC, ZERO_POINT
from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, inlined, specialized
from streamq.codecs.kernels.floats import F16, F32, load_run, narrow
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.search.tile import (
    TILE_BYTES,
    read_importance,
    read_tile,
    sum_of_squares,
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
_INFINITY = float("inf")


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
    """Weighted sums of each miss in steps, of miss * place, and of its square."""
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
def _nearest(value: Any, scale: Any, bias: Any, top: Any, grid: int) -> Any:
    """The code on a stored grid, and by how much it misses."""
    if grid == BIASED:
        code = round_to_even(minimum(maximum((value - bias) / scale, 0.0), top))
        return code, code * scale + bias - value
    code = minimum(maximum(round_to_even(value / scale) + bias, 0.0), top)
    return code, (code - bias) * scale - value


@inlined
def _store_floats(data: Any, index: int, values: Any, kind: int) -> None:
    if kind == F32:
        store(data, 4 * index, values)
    else:
        store(data, 2 * index, convert(narrow(values, kind)[0], uint16))


@specialized(
    READ,
    WRITE,
    WRITE,
    WRITE,
    READ,
    READ,
    int64,
    int64,
    int64,
    _STARTS,
    float32,
    float32,
    int64,
    int64,
)
def integer_search(kind: int, grid: int) -> Kernel:
    """The kernel takes whole tiles and the parts that `rtn_encoder` made of them."""
    largest = 65504.0 if kind == F16 else 2.0**127

    def search(
        source: Any,
        packed: Any,
        scales: Any,
        biases: Any,
        given: Any,
        tempered: Any,
        place_in_row: int,
        size: int,
        bits: int,
        starts: Any,
        stiff: Any,
        pull: Any,
        refits: int,
        tries: int,
    ) -> tuple[float, float]:
        values, places = scratch(TILE_BYTES), scratch(TILE_BYTES)
        weights, importance = scratch(TILE_BYTES), scratch(TILE_BYTES)
        zero = splat(0.0, float32, LANES)
        one, top = zero + 1.0, zero + ((1 << bits) - 1)
        error = energy = 0.0
        for first in range(0, packed.size * 8 // (size * bits), LANES):
            read_tile(source, first, size, kind, values)
            read_importance(given, place_in_row + first, size, importance)
            read_importance(tempered, place_in_row + first, size, weights)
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
            per_unit, spread = one / unit, zero
            for n in range(size):
                place = (row(values, n) - center) * per_unit
                store(places, ROW * n, place)
                spread = multiply_add(place * place, row(weights, n), spread)
            middle, pin = ((low + high) * 0.5 - center) * per_unit, (pin - center) * per_unit
            per_total, per_spread, stiffness = one / total, one / spread, spread * stiff
            grip = minimum(per_total * pull, 1.0)

            least, step, pivot = zero + _INFINITY, one, top * 0.5
            for n in range(len(starts) + refits):
                if n < len(starts):
                    inverse = one * starts[n, 0]
                    origin = top * 0.5 + starts[n, 1] - middle * inverse
                    if grid == BIASED:
                        at = multiply_add(pin, inverse, origin)
                        origin = multiply_add(round_to_even(at) - at, grip, origin)
                    elif grid == SYMMETRIC:
                        origin = bias
                    else:
                        origin = round_to_even(minimum(maximum(origin, 0.0), top))
                else:
                    inverse, origin = one / step, pivot
                plain, product, square = _miss_sums(places, weights, size, inverse, origin, top)
                turn = product * per_spread
                slope, rest = inverse + turn, square - turn * product
                if grid == BIASED:
                    shift = plain * per_total
                    origin, rest = origin + shift, rest - shift * plain
                share = stiffness / multiply_add(stiffness * slope, slope, rest)
                better = rest * share < least
                least = select(better, rest * share, least)
                step, pivot = select(better, slope * share, step), select(better, origin, pivot)

            least = bound = zero
            for n in range(tries + 1):
                new_scale, new_bias = scale, bias
                if n:
                    nudge = (n >> 1) * (2.0**-7.5 if n & 1 else -(2.0**-7.5))
                    new_scale, new_bias = narrow(step * unit * (1.0 + nudge), kind)[1], pivot
                    if grid == BIASED:
                        new_bias = narrow(center - new_scale * pivot, kind)[1]
                cost = strict = lean = zero
                for i in range(size):
                    miss = _nearest(row(values, i), new_scale, new_bias, top, grid)[1] * per_unit
                    weighted = miss * row(weights, i)
                    cost, lean = (
                        multiply_add(weighted, miss, cost),
                        multiply_add(weighted, row(places, i), lean),
                    )
                    strict = multiply_add(miss * miss, row(importance, i), strict)
                cost = multiply_add(lean * lean, per_spread * (stiff - 1.0), cost)
                if n:
                    sound = (new_scale > 0.0) & (
                        multiply_add(new_scale, top, absolute(new_bias)) < largest
                    )
                    better = sound & (cost < least) & (strict < bound)
                    least = select(better, cost, least)
                    scale, bias = select(better, new_scale, scale), select(better, new_bias, bias)
                else:
                    least, bound = cost, strict

            _store_floats(scales, first, scale, kind)
            if grid == BIASED:
                _store_floats(biases, first, bias, kind)
            elif grid == ZERO_POINT:
                store(biases, first, convert(convert(bias, int32), uint8))
            for n in range(size):
                code, miss = _nearest(row(values, n), scale, bias, top, grid)
                store(places, ROW * n, convert(code, int32))
                store(weights, ROW * n, miss)
            write_codes(places, size, bits, packed, first)
            error += sum_of_squares(weights, size)
            energy += sum_of_squares(values, size)
        return error, energy

    return search
