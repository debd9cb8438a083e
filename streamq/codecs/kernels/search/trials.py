"""Finds a good grid for each group of a tile, in 16-bit fixed point.

Each start lays a grid over the group, rounds, and fits the grid to those codes in closed form. A
fit is judged as it would be stored. A value's `place` is its distance from the middle of a grid
that just spans the group, in that grid's steps, which are `unit` long.

Each word holds two values of one group. Misses and places are multiplied by the roots of their
weights, whose squares sum to 1, so that no sum can overflow.
"""

from typing import Any

from numba import float32, int16, int32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.constants import BIASED, PAIR_LINES, SYMMETRIC
from streamq.codecs.kernels.fixed_point import (
    PAIRS,
    SUM_LANES,
    add_products,
    by_pair,
    times_fraction,
)
from streamq.codecs.kernels.floats import narrow
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.search.importance import FIRST, ROOTS, SECOND, halves
from streamq.codecs.kernels.simd import (
    ROUNDER,
    convert,
    load,
    multiply_add,
    round_to_even,
    select,
    splat,
    store,
)
from streamq.codecs.kernels.vector_type import at_least, at_most, maximum, minimum

_HALVES = 2 * PAIRS
_PLACES, _ROOTS, _ROOTED_PLACES, _PAIR_ROWS = range(4)
_INVERSE, _ORIGIN, _FACTOR, _OFFSET, _PLAIN, _PRODUCT, _SQUARE, _TRIAL_ROWS = range(8)
PAIRS_BYTES = 64 * _PAIR_ROWS * ROW  # Room for the largest group.
TRIALS_BYTES = 16 * _TRIAL_ROWS * ROW  # And for the most starts.
_INFINITY = float("inf")
_PULL = 3.0  # A value with a third of the weight starts on the grid.
_SHORT_GAP = 1.7  # Steps. To close a shorter one would stretch the grid too far.


@inlined
def _pairs(tile: Any, number: int, part: int) -> Any:
    return load(tile, ROW * number + part, int16, _HALVES)


@inlined
def _keep_sums(tile: Any, first: int, part: int, sums: Any) -> None:
    for n in range(len(sums)):
        store(tile, ROW * (first + n) + part, convert(by_pair(sums[n]), float32))


@inlined
def _place_values(values: Any, size: int, middle: Any, factor: Any, lines: Any, rooms: Any) -> Any:
    """The weighted sums of 1, of places and of their squares, and the two places of most weight."""
    (table, at, line), (pairs, sums) = lines, rooms
    store(sums, 0, middle)
    store(sums, ROW, factor)
    for part in range(0, ROW, 4 * PAIRS):
        less, times = load(sums, part, float32, PAIRS), load(sums, ROW + part, float32, PAIRS)
        total = moment = square = first = second = splat(0, int32, SUM_LANES)
        for n in range(size // 2):
            even = load(values, ROW * 2 * n + part, float32, PAIRS) - less
            odd = load(values, ROW * (2 * n + 1) + part, float32, PAIRS) - less
            place = halves(multiply_add(even, times, ROUNDER), multiply_add(odd, times, ROUNDER))
            start = at + n * PAIR_LINES * line + part
            root = load(table, start + ROOTS * line, int16, _HALVES)
            rooted = times_fraction(place, root)
            store(pairs, ROW * (n * _PAIR_ROWS + _PLACES) + part, place)
            store(pairs, ROW * (n * _PAIR_ROWS + _ROOTS) + part, root)
            store(pairs, ROW * (n * _PAIR_ROWS + _ROOTED_PLACES) + part, rooted)
            total, moment = add_products(total, root, root), add_products(moment, rooted, root)
            square = add_products(square, rooted, rooted)
            first = add_products(first, place, load(table, start + FIRST * line, int16, _HALVES))
            second = add_products(second, place, load(table, start + SECOND * line, int16, _HALVES))
        _keep_sums(sums, 0, part, (total, moment, square, first, second))
    return (row(sums, 0), row(sums, 1), row(sums, 2)), row(sums, 3), row(sums, 4)


@inlined
def _lay(trials: Any, at: int, inverse: Any, origin: Any, center: Any, top: Any, step: Any) -> None:
    """A grid on which `center` has the code `origin`. A step is `step` in fixed point."""
    inverse = at_most(at_least(inverse, 0.25), 1.99)
    factor = multiply_add(inverse, 2**14, ROUNDER)
    offset = multiply_add(origin - multiply_add(center, inverse, top * 0.5), step, ROUNDER)
    store(trials, ROW * (at + _INVERSE), inverse)
    store(trials, ROW * (at + _ORIGIN), origin)
    store(trials, ROW * (at + _FACTOR), halves(factor, factor))
    store(trials, ROW * (at + _OFFSET), halves(offset, offset))


@inlined
def _sum_misses(pairs: Any, size: int, bits: int, trials: Any, at: int) -> None:
    """Weighted sums of the misses, of miss * place, and of squares.

    Masking rounds down, so the grid lies half a step higher, and each miss is that much too low.
    """
    mask = splat(-1 << (15 - bits), int16, _HALVES)
    for part in range(0, ROW, 4 * PAIRS):
        factor, offset = _pairs(trials, at + _FACTOR, part), _pairs(trials, at + _OFFSET, part)
        plain = product = square = splat(0, int32, SUM_LANES)
        for n in range(0, size // 2 * _PAIR_ROWS, _PAIR_ROWS):
            exact = times_fraction(_pairs(pairs, n + _PLACES, part), factor) + offset
            code = minimum(maximum(exact, -(2**14)), 2**14 - 1) & mask
            root = _pairs(pairs, n + _ROOTS, part)
            miss = times_fraction(code - exact, root)
            plain, square = add_products(plain, miss, root), add_products(square, miss, miss)
            product = add_products(product, miss, _pairs(pairs, n + _ROOTED_PLACES, part))
        _keep_sums(trials, at + _PLAIN, part, (plain, product, square))


@inlined
def _pulled(code: Any, pull: Any) -> Any:
    """A move of that share of the way to the nearest whole code."""
    return (round_to_even(code) - code) * pull


@inlined
def best_grid(
    values: Any, span: Any, lines: Any, rooms: Any, plan: Any, kind: int, grid: int
) -> Any:
    """A scale and a bias or zero point, as stored. The scale is 0 if no trial gave a number."""
    (middle, unit), (pairs, trials), (size, bits, starts, refits) = span, rooms, plan
    table, at, line = lines
    zero = splat(0.0, float32, LANES)
    one, top, step = zero + 1.0, zero + ((1 << bits) - 1), zero + (1 << (15 - bits))
    per_unit, per_step = one / unit, one / step
    sums, first, second = _place_values(values, size, middle, per_unit * step * 2.0, lines, rooms)
    per_place, per_miss = per_step * 0.5, per_step * 2.0**-15
    total, moment = sums[0] * 2.0**-30, sums[1] * per_place * 2.0**-15
    per_total = one / total
    # Grids turn about this place: the weighted mean, or zero if there is no bias.
    center = moment * per_total if grid == BIASED else zero - middle * per_unit
    center_value, lean = multiply_add(center, unit, middle), moment - center * total
    spread = sums[2] * per_place * per_place - center * (moment + lean)
    per_spread = one / spread

    # A start puts the values of most weight on the grid, or nearer to it if they weigh less: by a
    # stretch for the gap between the two, or between one and zero, and by a shift.
    first, second = first * per_place - center, second * per_place - center
    share = load(table, table.size - 2 * line + at, float32, LANES)
    next_share = load(table, table.size - line + at, float32, LANES)
    pull = at_most(share * _PULL, 1.0)
    if grid == BIASED:
        gap, gap_pull = second - first, at_most(next_share * _PULL / (one - share), 1.0)
    else:
        gap, gap_pull = first, pull
    gap_pull = gap_pull * gap / multiply_add(gap, gap, _SHORT_GAP**2)
    for n in range(len(starts)):
        inverse = one * starts[n, 0]
        inverse = inverse + _pulled(gap * inverse, gap_pull)
        origin = multiply_add(center, inverse, top * 0.5 + starts[n, 1])
        if grid == BIASED:
            origin = origin + _pulled(multiply_add(first, inverse, origin), pull)
        elif grid == SYMMETRIC:
            origin = (top + 1.0) * 0.5
        else:
            origin = round_to_even(at_most(at_least(origin, 0.0), top))
        _lay(trials, n * _TRIAL_ROWS, inverse, origin, center, top, step)

    least, best_scale, best_bias, count = zero + _INFINITY, zero, zero, len(starts)
    for refit in range(refits + 1):
        if refit:
            inverse, count = unit / best_scale, 1
            origin = (center_value - best_bias) / best_scale if grid == BIASED else best_bias
            _lay(trials, 0, inverse, origin, center, top, step)
        # In loops of their own, the trials' long chains of dependent steps overlap.
        for n in range(0, count * _TRIAL_ROWS, _TRIAL_ROWS):
            _sum_misses(pairs, size, bits, trials, n)
        for n in range(0, count * _TRIAL_ROWS, _TRIAL_ROWS):
            low = row(trials, n + _PLAIN) * per_miss
            plain = multiply_add(total, 0.5, low)
            square = multiply_add(row(trials, n + _SQUARE), per_step * per_step, low + total * 0.25)
            product = multiply_add(row(trials, n + _PRODUCT), per_step * per_place, lean * 0.5)
            product = product - center * low
            # Regress the codes on the places: `rest` is what that line leaves unexplained.
            turn = product * per_spread
            slope, rest = row(trials, n + _INVERSE) + turn, square - turn * product
            origin = row(trials, n + _ORIGIN)
            if grid == BIASED:
                shift = plain * per_total
                origin, rest = origin + shift, rest - shift * plain
            codes_spread = multiply_add(spread * slope, slope, rest)
            ratio = spread / codes_spread
            scale, bias = narrow(slope * ratio * unit, kind)[1], origin
            off = scale * per_unit - slope * ratio
            error = multiply_add(off * off, codes_spread, rest * ratio)
            if grid == BIASED:
                wanted = center_value - scale * origin
                bias = narrow(wanted, kind)[1]
                off = (bias - wanted) * per_unit
                error = multiply_add(off * off, total, error)
            better = error < least
            least = select(better, error, least)
            best_scale, best_bias = (
                select(better, scale, best_scale),
                select(better, bias, best_bias),
            )
    return best_scale, best_bias
