"""Finds the points of one group in a codebook, at the best of four scales.

The values' cell gives a short list of candidates. Two sums of each, of w*c*x and of w*c*c, give
its error at any scale: so further scales cost almost nothing. Levels are counted in steps here.
"""

from typing import Any

from numba import float32, int32, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import (
    EVEN_SIGNS,
    INDICES,
    LANES,
    SHIFT,
    SHIFT_BY_GROUP,
    SHIFT_BY_POINT,
    SIGNS,
)
from streamq.codecs.kernels.ggml.grids import reciprocal
from streamq.codecs.kernels.ggml.lanes import ROW, bits_row, gather_at, row
from streamq.codecs.kernels.simd import (
    absolute,
    bitcast,
    convert,
    multiply_add,
    round_to_even,
    scratch,
    select,
    splat,
    store,
)
from streamq.codecs.kernels.vector_type import maximum, minimum

_FAR = 1e30
_FACTOR_BYTES = 32 * ROW
SUM_ROWS = 4  # For each candidate: its levels, then the sums of w*c*x, w*c*c and w*c.


@inlined
def _zeros() -> Any:
    return splat(0.0, float32, LANES)


@inlined
def take_signs(values: Any, weights: Any, fields: Any, first: int, signs: int) -> None:
    """Of 8 values, which keep their sizes. One that must have the wrong sign stays negative."""
    negatives = odd = cheapest = splat(0, uint32, LANES)
    least = splat(_FAR, float32, LANES)
    for at in range(8):
        value = row(values, first + at)
        is_negative, size = bitcast(value, uint32) >> 31, absolute(value)
        negatives, odd = negatives | (is_negative << at), odd ^ is_negative
        store(values, ROW * (first + at), size)
        if signs == EVEN_SIGNS:
            cost = size * row(weights, first + at)
            cheapest = select(cost < least, splat(1 << at, uint32, LANES), cheapest)
            least = minimum(cost, least)
    if signs == EVEN_SIGNS:
        flipped = select(odd == 1, cheapest, 0)
        negatives = negatives ^ flipped
        for at in range(8):
            store(values, ROW * (first + at), bits_row(values, first + at) | (flipped >> at << 31))
    store(fields, ROW * (SIGNS + first // 8), negatives)


def group_search(dimensions: int, shifts: bool) -> Any:
    bits = 2 if dimensions == 8 else 3
    mask, widths = 2**bits - 1, tuple(2.0 ** (-bits * axis) for axis in range(dimensions))

    @inlined
    def sum_candidates(run: Any, book: Any, inverse: Any, sums: Any, place: int) -> Any:
        """Of one point's values. Also gives the sums of their weights, plain and times x."""
        values, weights, first, count = run
        table, lowest, cells = book
        factors = scratch(_FACTOR_BYTES)
        cell, total, moment = _zeros(), _zeros(), _zeros()
        # A shift lies half way between its two sets of levels.
        offset = cells.offset - cells.gain * (lowest - 0.5 * SHIFT * shifts)
        for axis in range(dimensions - 1, -1, -1):
            value, weight = row(values, first + axis), row(weights, first + axis)
            own = round_to_even(multiply_add(value, inverse * cells.gain, offset))
            cell = multiply_add(cell, cells.top + 1, minimum(maximum(own, 0.0), cells.top))
            total, moment = total + weight, multiply_add(weight, value, moment)
            # The loop below does not shift a level's bits down, so these undo that.
            scaled = weight * widths[axis]
            store(factors, ROW * axis, scaled * value)
            store(factors, ROW * (8 + axis), scaled * widths[axis])
            store(factors, ROW * (16 + axis), scaled * (2 * lowest))
            if shifts:
                store(factors, ROW * (24 + axis), scaled)
        offsets = convert(cell, int32) * table.shape[1]
        for batch in range(0, count, 8):
            pairs = gather_at(table, offsets + batch)
            for pair in range(4):
                at = ROW * SUM_ROWS * (place + batch + 2 * pair)
                store(sums, at, pairs[pair])
                store(sums, at + ROW * SUM_ROWS, pairs[pair] >> 16)
        for at in range(SUM_ROWS * place, SUM_ROWS * (place + count), SUM_ROWS):
            point = bits_row(sums, at)
            products, plain = moment * lowest, total * lowest
            squares = plain * lowest
            for axis in range(dimensions):
                level = convert(point & (mask << bits * axis), float32)
                products = multiply_add(level, row(factors, axis), products)
                slope = multiply_add(level, row(factors, 8 + axis), row(factors, 16 + axis))
                squares = multiply_add(level, slope, squares)
                if shifts:
                    plain = multiply_add(level, row(factors, 24 + axis), plain)
            store(sums, ROW * (at + 1), products)
            store(sums, ROW * (at + 2), squares)
            if shifts:  # The sum of squares once it is shifted.
                shifted = multiply_add(plain, -2 * SHIFT, multiply_add(total, SHIFT**2, squares))
                store(sums, ROW * (at + 3), shifted)
        return moment * SHIFT

    @inlined
    def greatest_gains(sums: Any, place: int, count: int, squares_at: int, scales: Any) -> Any:
        """At each scale s, the most that a candidate takes off the error, over 2 s."""
        a = b = c = d = splat(-_FAR, float32, LANES)
        h0, h1, h2, h3 = scales[0] * -0.5, scales[1] * -0.5, scales[2] * -0.5, scales[3] * -0.5
        for at in range(SUM_ROWS * place, SUM_ROWS * (place + count), SUM_ROWS):
            products, squares = row(sums, at + 1), row(sums, at + squares_at)
            a = maximum(multiply_add(squares, h0, products), a)
            b = maximum(multiply_add(squares, h1, products), b)
            c = maximum(multiply_add(squares, h2, products), c)
            d = maximum(multiply_add(squares, h3, products), d)
        return a, b, c, d

    @inlined
    def best_candidate(sums: Any, place: int, count: int, scale: Any, is_shifted: Any) -> Any:
        """Its gain, less what a shift takes from every candidate, and its levels."""
        best, half = splat(-_FAR, float32, LANES), scale * -0.5
        point = bits_row(sums, SUM_ROWS * place)
        for at in range(SUM_ROWS * place, SUM_ROWS * (place + count), SUM_ROWS):
            products, squares = row(sums, at + 1), row(sums, at + 2)
            if shifts:
                squares = select(is_shifted == 1, row(sums, at + 3), squares)
            gain = multiply_add(squares, half, products)
            point = select(gain > best, bits_row(sums, at), point)
            best = maximum(gain, best)
        return best, point & 0xFFFF

    @inlined
    def search(run: Any, book: Any, count: int, centre: Any, scales: Any, work: Any) -> Any:
        """Leaves each point's levels among the fields. Gives the number of the best scale."""
        values, weights, first, size = run
        sums, totals, fields, signs = work
        inverse = reciprocal(centre)
        for trial in range(8):
            store(totals, ROW * trial, _zeros())
        for number in range(size // dimensions):
            own, place = (values, weights, first + number * dimensions, count), number * count
            loss = sum_candidates(own, book, inverse, sums, place)
            gains = lowered = greatest_gains(sums, place, count, 2, scales)
            if shifts:
                store(totals, ROW * (8 + number), loss)
                lowered = greatest_gains(sums, place, count, 3, scales)
            for trial in range(4):
                gain = gains[trial]
                if shifts and signs == SHIFT_BY_POINT:
                    gain = maximum(gain, lowered[trial] - loss)
                if shifts and signs == SHIFT_BY_GROUP:
                    store(totals, ROW * (4 + trial), row(totals, 4 + trial) + lowered[trial] - loss)
                store(totals, ROW * trial, row(totals, trial) + gain)
        best, scale = splat(-_FAR, float32, LANES), scales[0]
        chosen = splat(0, uint32, LANES)
        for trial in range(8 if shifts and signs == SHIFT_BY_GROUP else 4):
            gain = row(totals, trial) * scales[trial % 4]
            scale = select(gain > best, scales[trial % 4], scale)
            chosen = select(gain > best, splat(trial, uint32, LANES), chosen)
            best = maximum(gain, best)
        for number in range(size // dimensions):
            at, is_shifted = first // dimensions + number, chosen >> 2
            gain, point = best_candidate(sums, number * count, count, scale, is_shifted)
            if shifts and signs == SHIFT_BY_POINT:
                other = best_candidate(sums, number * count, count, scale, is_shifted | 1)
                is_better = other[0] - row(totals, 8 + number) > gain
                point = select(is_better, other[1], point)
                is_shifted = select(is_better, is_shifted | 1, is_shifted)
            store(fields, ROW * (INDICES + at), point)
            if shifts:
                store(fields, ROW * (SIGNS + at), is_shifted)
        return chosen & 3

    return search
