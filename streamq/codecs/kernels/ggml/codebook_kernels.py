"""The encoder and the decoder of the codebook types. Both take whole tiles."""

from typing import Any

from numba import float32, float64, types, uint16, uint32

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, inlined, specialized
from streamq.codecs.kernels.constants import F16, F32
from streamq.codecs.kernels.floats import widen
from streamq.codecs.kernels.ggml.codebook_search import SUM_ROWS, group_search, take_signs
from streamq.codecs.kernels.ggml.geometry import (
    BOOK_BLOCK,
    EVEN_SIGNS,
    FIELD_ROWS,
    INDICES,
    LANES,
    MOST_CANDIDATES,
    MULTIPLES,
    SHIFT,
    SHIFT_BY_GROUP,
    SIGNS,
    UNIT,
    BookGeometry,
    BookPlan,
    Cells,
    Levels,
)
from streamq.codecs.kernels.ggml.grids import keep_half, reciprocal
from streamq.codecs.kernels.ggml.groups import peak_of
from streamq.codecs.kernels.ggml.lanes import ROW, bits_row, look_up, row
from streamq.codecs.kernels.ggml.tiles import (
    MOVES,
    WORD_BYTES,
    read_blocks,
    read_values,
    write_blocks,
    write_rows,
)
from streamq.codecs.kernels.simd import (
    absolute,
    bitcast,
    convert,
    fold_sum,
    lane,
    multiply_add,
    round_to_even,
    scratch,
    select,
    splat,
    square_root,
    store,
)
from streamq.codecs.kernels.vector_type import maximum, minimum

_VALUE_BYTES, _FIELD_BYTES, _SMALL_BYTES = BOOK_BLOCK * ROW, FIELD_ROWS * ROW, 16 * ROW
_SUM_BYTES = MOST_CANDIDATES * SUM_ROWS * ROW
GEOMETRY = types.NamedUniTuple(types.int64, len(BookGeometry._fields), BookGeometry)
LEVELS, CELLS, _PLAN = (
    types.NamedUniTuple(types.float64, len(kind._fields), kind)
    for kind in (Levels, Cells, BookPlan)
)
_LIST, TABLE = (types.Array(types.uint16, n, "C", readonly=True) for n in (1, 2))
_SCOUTS = types.Array(types.int64, 1, "C", readonly=True)


def level_reader(dimensions: int, shifts: bool) -> Any:
    bits, highest = (2, 2) if dimensions == 8 else (3, 7)
    mask = 2**bits - 1

    @inlined
    def level_at(fields: Any, point: int, axis: int, levels: Any) -> Any:
        """Without its sign, from fields that hold the points themselves."""
        number = bits_row(fields, INDICES + point) >> bits * axis & mask
        level = multiply_add(convert(number, float32), levels.step, levels.lowest)
        if shifts:
            return multiply_add(convert(bits_row(fields, SIGNS + point), float32), -SHIFT, level)
        return select(number == highest, level + levels.extra, level)

    return level_at


@inlined
def _multiple(fields: Any, group: int) -> Any:
    return convert(bits_row(fields, MULTIPLES + group) * 2 + 1, float32)


@specialized(
    READ,
    WRITE,
    types.int64,
    READ,
    types.int64,
    types.Tuple((GEOMETRY, LEVELS, MOVES, _LIST)),
    types.Tuple((_PLAN, CELLS, TABLE, _SCOUTS)),
)
def encoder(dimensions: int, shifts: bool) -> Kernel:
    """The first five arguments, and the result, are those of `block_encoder`."""
    search, level_at = group_search(dimensions, shifts), level_reader(dimensions, shifts)

    @inlined
    def fit(run: Any, fields: Any, levels: Any) -> Any:
        """The weighted sums of level * value and of level^2."""
        values, weights, first, size = run
        products = squares = splat(0.0, float32, LANES)
        for point in range(first // dimensions, (first + size) // dimensions):
            for axis in range(dimensions):
                at, level = point * dimensions + axis, level_at(fields, point, axis, levels)
                weighted = level * row(weights, at)
                products = multiply_add(weighted, row(values, at), products)
                squares = multiply_add(weighted, level, squares)
        return products, squares

    @inlined
    def weigh(run: Any, inverse: Any, emphasis: float, has_importance: bool) -> Any:
        """Sets how much each error counts. Gives the sums of weights and of weighted squares."""
        values, weights, first, size = run
        total = squares = splat(0.0, float32, LANES)
        for at in range(first, first + size):
            value = row(values, at)
            share = value * value * inverse
            weight = square_root(multiply_add(share * share, emphasis, 1.0))
            if has_importance:
                weight = weight * row(weights, at)
            store(weights, ROW * at, weight)
            total, squares = total + weight, multiply_add(value * weight, value, squares)
        return total, squares

    def encode(
        source: Any, out: Any, kind: int, importance: Any, start: int, form: Any, settings: Any
    ) -> tuple[float, float]:
        (geometry, levels, moves, indices), (plan, cells, table, scouts) = form, settings
        values, weights, sums = scratch(_VALUE_BYTES), scratch(_VALUE_BYTES), scratch(_SUM_BYTES)
        fields, words = scratch(_FIELD_BYTES), scratch(WORD_BYTES)
        totals, found = scratch(_SMALL_BYTES), scratch(_SMALL_BYTES)
        book, work = (
            (table, levels.lowest / levels.step, cells),
            (sums, totals, fields, geometry.signs),
        )
        size, groups = geometry.group, BOOK_BLOCK // geometry.group
        total_error = total_energy = splat(0.0, float64, LANES)
        for number in range(out.size // (LANES * geometry.block_bytes)):
            index = number * LANES * BOOK_BLOCK
            read_values(source, index, BOOK_BLOCK, kind, values)
            if importance.size:
                column = (start + index) % (importance.size // 4 - LANES * BOOK_BLOCK)
                read_values(importance, column, BOOK_BLOCK, F32, weights)
            # Over the block's peak, no sum overflows or vanishes.
            peak = absolute(peak_of((values, weights, 0, BOOK_BLOCK)))
            inverse, energy = reciprocal(peak), splat(0.0, float32, LANES)
            for at in range(BOOK_BLOCK):
                value = row(values, at) * inverse
                energy = multiply_add(value, value, energy)
                store(values, ROW * at, value)
            inverse, energy = reciprocal(energy) * BOOK_BLOCK, energy * peak * peak

            # Scout for each group's scale, among few candidates. The largest sets the unit.
            largest = signal = splat(0.0, float32, LANES)
            for group in range(groups):
                run = values, weights, group * size, size
                total, own = weigh(run, inverse, plan.emphasis, importance.size > 0)
                if not shifts:
                    for first in range(group * size, (group + 1) * size, 8):
                        take_signs(values, weights, fields, first, geometry.signs)
                store(found, ROW * group, square_root(own / total) * plan.start)
                signal = signal + own
            unit = multiples = low = splat(0.0, float32, LANES)
            products = squares = splat(0.0, float32, LANES)
            for stage in range(scouts.size + 1):  # One loop, so that the search is compiled once.
                is_final, ratio = stage == scouts.size, plan.spacing
                if is_final:
                    for group in range(groups):
                        largest = maximum(row(found, group), largest)
                    unit = largest * (plan.headroom / (2 * geometry.top + 1))
                    # F16 has no smaller unit, and rounding up to it would blow up tiny values.
                    finest = minimum(reciprocal(peak) * (levels.step * 2.0**-24), 16.0)
                    unit = maximum(unit, finest)
                for group in range(groups):
                    run, centre = (values, weights, group * size, size), row(found, group)
                    if is_final:
                        centre = maximum(centre, unit)
                        low = round_to_even(multiply_add(centre * reciprocal(unit), 0.5, -2.0))
                        low = minimum(maximum(low, 0.0), geometry.top - 3)
                        least, step = multiply_add(low, 2.0, 1.0) * unit, unit * 2.0
                        scales = least, least + step, least + step * 2.0, least + step * 3.0
                    else:
                        least = centre * (1 - 1.5 * ratio)
                        step = centre * ratio
                        scales = least, least + step, least + step * 2.0, least + step * 3.0
                    count = table.shape[1] if is_final else scouts[stage]
                    chosen = search(run, book, count, centre, scales, work)
                    product, square = fit(run, fields, levels)
                    if is_final:
                        store(fields, ROW * (MULTIPLES + group), convert(low, uint32) + chosen)
                        multiples = _multiple(fields, group)
                        products = multiply_add(product, multiples, products)
                        squares = multiply_add(square * multiples, multiples, squares)
                    else:
                        store(found, ROW * group, absolute(product) * levels.step / square)

            nearest, unbiased = products / squares, signal * reciprocal(products)
            unit = multiply_add(minimum(unbiased - nearest, nearest), plan.unbiasing, nearest)
            unit = keep_half(fields, UNIT, unit * peak)
            error = splat(0.0, float32, LANES)
            for point in range(BOOK_BLOCK // dimensions):
                scale = _multiple(fields, point * dimensions // size) * unit
                for axis in range(dimensions):
                    exact = row(values, point * dimensions + axis) * peak
                    miss = level_at(fields, point, axis, levels) * scale - exact
                    error = multiply_add(miss, miss, error)
                own = look_up(indices, bits_row(fields, INDICES + point))
                store(fields, ROW * (INDICES + point), own)
            total_error = total_error + convert(error, float64)
            total_energy = total_energy + convert(energy, float64)
            offset = number * LANES * geometry.block_bytes
            write_blocks(fields, words, moves, out, offset, geometry.block_bytes)
        return lane(fold_sum(total_error, 1), 0), lane(fold_sum(total_energy, 1), 0)

    return encode


@specialized(READ, WRITE, types.Tuple((GEOMETRY, LEVELS, MOVES, _LIST)))
def decoder(dimensions: int, shifts: bool) -> Kernel:
    """The kernel writes float32."""
    level_at = level_reader(dimensions, shifts)

    def decode(packed: Any, out: Any, form: Any) -> None:
        geometry, levels, moves, points = form
        fields, words, values = scratch(_FIELD_BYTES), scratch(WORD_BYTES), scratch(_SMALL_BYTES)
        size = geometry.block_bytes
        for number in range(packed.size // (LANES * size)):
            read_blocks(packed, number * LANES * size, size, moves, words, fields)
            unit = widen(convert(bits_row(fields, UNIT), uint16), F16)
            for point in range(BOOK_BLOCK // dimensions):
                first = point * dimensions
                own = look_up(points, bits_row(fields, INDICES + point))
                store(fields, ROW * (INDICES + point), own)
                scale = unit * _multiple(fields, first // geometry.group)
                negatives = bits_row(fields, SIGNS + first // 8)
                if geometry.signs == SHIFT_BY_GROUP:  # Only a group's first point has it.
                    store(fields, ROW * (SIGNS + point), bits_row(fields, SIGNS + (point & ~3)))
                if geometry.signs == EVEN_SIGNS:
                    odd = negatives ^ (negatives >> 4)
                    odd = odd ^ (odd >> 2)
                    negatives = negatives | ((odd ^ (odd >> 1)) << 7)
                for axis in range(dimensions):
                    value = bitcast(scale * level_at(fields, point, axis, levels), uint32)
                    if not shifts:
                        value = value ^ (negatives >> (first + axis) % 8 << 31)
                    store(values, ROW * axis, value)
                for axis in range(0, dimensions, 4):
                    offset = 4 * (number * LANES * BOOK_BLOCK + first + axis)
                    write_rows(values, axis, out, offset, 4 * BOOK_BLOCK)

    return decode
