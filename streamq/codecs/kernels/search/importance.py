"""A row of importance, in the forms that the integer search reads.

The table has lines of words. A line holds one number for each group of a row, and goes on into the
next row as far as any tile reaches.
"""

from typing import Any

from numba import float32, int16, int32, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.constants import LEAST_SHARE, MEDIAN_SHARE, PAIR_LINES
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.simd import (
    ROUNDER,
    bitcast,
    load,
    multiply_add,
    select,
    splat,
    square_root,
    store,
)
from streamq.codecs.kernels.vector_type import maximum

# Each pair of places has these lines: importance as given, for either place; the roots of tempered
# importance, as fractions whose squares sum to 1; and marks on the place of most weight, and on
# the next. Two lines at the end have the shares of those two places.
EVEN, ODD, ROOTS, FIRST, SECOND = range(PAIR_LINES)


@inlined
def halves(even: Any, odd: Any) -> Any:
    """Pairs of int16, from floats to which ROUNDER was added."""
    return bitcast((bitcast(even, uint32) & 0xFFFF) | (bitcast(odd, uint32) << 16), int16)


@inlined
def _median(shares: Any, size: int) -> Any:
    """Its leading bits, one by one."""
    found = splat(0, int32, LANES)
    for bit in range(29, 15, -1):
        tried, below = found | (1 << bit), splat(0, int32, LANES)
        for n in range(size):
            below = select(row(shares, n) < bitcast(tried, float32), below + 1, below)
        found = select(below > size // 2, found, tried)
    return bitcast(found, float32)


@inlined
def _mark(first: Any, n: int) -> Any:
    """A pair that is 1 at the place `first`, if that is `n` or the next."""
    none = splat(0, int32, LANES)
    return select(first == n, none + 1, select(first == n + 1, none + (1 << 16), none))


@inlined
def fill_table(importance: Any, size: int, table: Any, shares: Any) -> Any:
    """Gives the bytes of a line. `shares` is room for a tile."""
    groups, line = importance.size // (4 * size), table.size // (size // 2 * PAIR_LINES + 2)
    zero = splat(0.0, float32, LANES)
    for at in range(0, line, ROW):
        for group in range(LANES):
            start = (at // 4 + group) % groups * size
            for n in range(size):
                store(shares, ROW * n + 4 * group, load(importance, 4 * (start + n), float32, 1))
        most = next_most = zero - 1.0
        first = second = splat(0, int32, LANES)
        for n in range(size):
            own = row(shares, n)
            second = select(own > most, first, select(own > next_most, n, second))
            next_most = select(own > most, most, maximum(own, next_most))
            first, most = select(own > most, n, first), maximum(own, most)
        total = zero
        for n in range(size):
            share = select(most > 0.0, row(shares, n) / most, 1.0)
            store(shares, ROW * n, share)
            total = total + share
        floor = multiply_add(_median(shares, size), MEDIAN_SHARE, LEAST_SHARE)
        per_total = (zero + 1.0) / multiply_add(floor, size, total)
        for n in range(0, size, 2):
            even, odd = row(shares, n), row(shares, n + 1)
            start = at + n // 2 * PAIR_LINES * line
            roots = halves(
                multiply_add(square_root((even + floor) * per_total), 2**15 - 1, ROUNDER),
                multiply_add(square_root((odd + floor) * per_total), 2**15 - 1, ROUNDER),
            )
            store(table, start + EVEN * line, even)
            store(table, start + ODD * line, odd)
            store(table, start + ROOTS * line, roots)
            store(table, start + FIRST * line, _mark(first, n))
            store(table, start + SECOND * line, _mark(second, n))
        runner_up = select(most > 0.0, next_most / most, 1.0)
        store(table, table.size - 2 * line + at, (floor + 1.0) * per_total)
        store(table, table.size - line + at, (floor + runner_up) * per_total)
    return line
