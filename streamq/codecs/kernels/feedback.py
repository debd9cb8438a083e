"""Rounds a run of columns in turn, adding to each a share of the errors of those before it.

Arrays are transposed: a line is a column of the matrix, and each lane has one of its rows.
"""

from typing import Any

from numba import float32, int32, types, uint8, uint32

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, inlined, specialized
from streamq.codecs.kernels.constants import E4M3_LEVELS, FEEDBACK_RUN
from streamq.codecs.kernels.ggml import codebook_kernels as books
from streamq.codecs.kernels.ggml.codebook_search import SUM_ROWS, group_search, take_signs
from streamq.codecs.kernels.ggml.geometry import (
    CENTERED,
    FIELD_ROWS,
    INDICES,
    LANES,
    MICROSCALED,
    MOST_CANDIDATES,
    NONLINEAR,
    OFFSET,
    SIGNS,
)
from streamq.codecs.kernels.ggml.grids import reciprocal
from streamq.codecs.kernels.ggml.lanes import ROW, bits_row, row
from streamq.codecs.kernels.ggml.levels import nearest_e2m1, nearest_nonlinear, nearest_uniform
from streamq.codecs.kernels.ggml.tiles import GEOMETRY
from streamq.codecs.kernels.minifloats import round_to_code
from streamq.codecs.kernels.simd import (
    absolute,
    bitcast,
    convert,
    load,
    multiply_add,
    scratch,
    splat,
    store,
)
from streamq.codecs.kernels.vector_type import maximum, minimum

_RUN_BYTES, _GROUP_BYTES, _FIELD_BYTES = FEEDBACK_RUN * ROW, 32 * ROW, FIELD_ROWS * ROW
_SUM_BYTES = MOST_CANDIDATES * SUM_ROWS * ROW
_COLUMNS = types.Array(types.int64, 1, "C", readonly=True)
_FLOATS = types.Array(types.float32, 1, "C", readonly=True)
_SHARES = types.Array(types.float32, 2, "C", readonly=True)


@inlined
def _nearest_e4m3(value: Any, inverse: Any, _geometry: Any) -> Any:
    code, size = round_to_code(minimum(absolute(value) * inverse, 448.0), 8)
    sign = bitcast(value, uint32) & 0x80000000
    return code | (sign >> 24), bitcast(bitcast(size, uint32) | sign, float32)


_NEAREST = {
    CENTERED: nearest_uniform,
    OFFSET: nearest_uniform,
    NONLINEAR: nearest_nonlinear,
    MICROSCALED: nearest_e2m1,
    E4M3_LEVELS: _nearest_e4m3,
}


@inlined
def _fed(target: Any, recent: Any, shares: Any, column: int, count: int) -> Any:
    """With its shares of the first `count` errors. Four sums hide the multiplier's latency."""
    b = c = d = splat(0.0, float32, LANES)
    for at in range(0, count - 3, 4):
        target = multiply_add(row(recent, at), shares[column, at], target)
        b = multiply_add(row(recent, at + 1), shares[column, at + 1], b)
        c = multiply_add(row(recent, at + 2), shares[column, at + 2], c)
        d = multiply_add(row(recent, at + 3), shares[column, at + 3], d)
    for at in range(count & ~3, count):
        b = multiply_add(row(recent, at), shares[column, at], b)
    return (target + b) + (c + d)


@specialized(_COLUMNS, READ, _SHARES, WRITE, READ, READ, WRITE, GEOMETRY)
def column_rounder(family: int) -> Kernel:
    """`errors` comes with what each column is to be rounded from, but for this run's feedback.

    It and `values` hold the run. The scales, offsets and codes are those of all columns.
    """
    nearest = _NEAREST[family]

    def round_columns(
        columns: Any,
        values: Any,
        shares: Any,
        errors: Any,
        scales: Any,
        offsets: Any,
        codes: Any,
        geometry: Any,
    ) -> None:
        recent, rows = scratch(_RUN_BYTES), values.size // (4 * columns.size)
        for first in range(0, rows, LANES):
            for n in range(columns.size):
                at, grid = 4 * (n * rows + first), 4 * (columns[n] // geometry.group * rows + first)
                scale = load(scales, grid, float32, LANES)
                offset = load(offsets, grid, float32, LANES)
                target = _fed(load(errors, at, float32, LANES), recent, shares, n, n)
                code, level = nearest(target - offset, reciprocal(scale), geometry)
                error = load(values, at, float32, LANES) - multiply_add(level, scale, offset)
                store(codes, columns[n] * rows + first, convert(code, uint8))
                store(recent, ROW * n, error)
                store(errors, at, error)

    return round_columns


@specialized(
    _COLUMNS,
    READ,
    _SHARES,
    WRITE,
    _FLOATS,
    types.Tuple((READ, WRITE, WRITE, WRITE)),
    types.Tuple((books.GEOMETRY, books.LEVELS, books.CELLS, books.TABLE)),
)
def group_rounder(dimensions: int, shifts: bool) -> Kernel:
    """The same for codebooks, a whole group at a time. It may move a group's sub-scale.

    `chosen` has the blocks' units, and words of sub-scales, of points, and of signs or shifts.
    """
    search, level_at = group_search(dimensions, shifts), books.level_reader(dimensions, shifts)

    def round_groups(
        columns: Any, values: Any, shares: Any, errors: Any, importance: Any, chosen: Any, form: Any
    ) -> None:
        (units, multiples, points, signs), (geometry, levels, cells, table) = chosen, form
        recent, fields, sums = scratch(_RUN_BYTES), scratch(_FIELD_BYTES), scratch(_SUM_BYTES)
        group, weights, totals = scratch(_GROUP_BYTES), scratch(_GROUP_BYTES), scratch(_GROUP_BYTES)
        book = table, levels.lowest / levels.step, cells
        rows, size = values.size // (4 * columns.size), geometry.group
        for first in range(0, rows, LANES):
            for start in range(0, columns.size, size):
                column = columns[start]
                unit = load(units, 4 * (column // 256 * rows + first), float32, LANES)
                inverse = reciprocal(unit * levels.step)
                for n in range(size):
                    target = load(errors, 4 * ((start + n) * rows + first), float32, LANES)
                    target = _fed(target, recent, shares, start + n, start) * inverse
                    store(group, ROW * n, minimum(maximum(target, -1e4), 1e4))
                    store(weights, ROW * n, splat(importance[column + n], float32, LANES))
                if not shifts:
                    for n in range(0, size, 8):
                        take_signs(group, weights, fields, n, geometry.signs)

                # Feedback widens the values, so more of the sub-scales to try are larger.
                place = 4 * (column // size * rows + first)
                before = convert(load(multiples, place, int32, LANES), float32)
                low = minimum(maximum(before - 1.0, 0.0), geometry.top - 3)
                least, centre = multiply_add(low, 2.0, 1.0), multiply_add(before, 2.0, 1.0)
                scales = least, least + 2.0, least + 4.0, least + 6.0
                run, work = (group, weights, 0, size), (sums, totals, fields, geometry.signs)
                best = convert(low, uint32) + search(
                    run, book, table.shape[1], centre, scales, work
                )
                store(multiples, place, best)

                scale = convert(best * 2 + 1, float32) * unit
                for n in range(size):
                    point, negatives = n // dimensions, bits_row(fields, SIGNS + n // 8)
                    kept = bitcast(scale * level_at(fields, point, n % dimensions, levels), uint32)
                    if not shifts:
                        kept = kept ^ (negatives >> n % 8 << 31)
                    at = 4 * ((start + n) * rows + first)
                    error = load(values, at, float32, LANES) - bitcast(kept, float32)
                    store(recent, ROW * (start + n), error)
                    store(errors, at, error)
                    if n % dimensions == 0:
                        at = 4 * ((column + n) // dimensions * rows + first)
                        store(points, at, bits_row(fields, INDICES + point))
                        store(signs, 4 * ((column + n) // 8 * rows + first), negatives)

    return round_groups
