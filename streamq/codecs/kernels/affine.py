"""Kernels of the integer codecs: value = code * scale + bias, or (code - zero point) * scale.

The encoder takes a tile that fits L1 through four short loops: ranges, grids, codes, packing.
One fused loop has dependency chains too long for the CPU to overlap, and runs at half the speed.
"""

from typing import Any

from numba import float32, float64, int32, uint8, uint16, uint32

from streamq.codecs.kernels.bitstream import spread, squeeze
from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, inlined, specialized
from streamq.codecs.kernels.constants import BF16, BIASED, F32, STEP, SYMMETRIC, ZERO_POINT
from streamq.codecs.kernels.floats import (
    from_sort_keys,
    load_factor,
    load_pairs,
    load_sort_keys,
    narrow,
    prefetch_step,
    store_one,
    store_pairs,
    store_run,
)
from streamq.codecs.kernels.simd import (
    ROUNDER,
    absolute,
    convert,
    fold_max,
    fold_min,
    fold_sum,
    lane,
    load,
    multiply_add,
    pair_max,
    pair_min,
    restride,
    round_to_even,
    scratch,
    select,
    splat,
    splat_like,
    store,
)
from streamq.codecs.kernels.stored_scales import rounded_in_range, stored_scales
from streamq.codecs.kernels.vector_type import at_least, at_most, maximum, minimum

TILE = 32  # Groups.
LANES = 8
_PAIRS = STEP // 2
_COLUMN = 4 * TILE  # Bytes of one float32 for each group of a tile.
_PARTIAL = 4 * LANES  # Bytes of one group's partial minima or maxima.
_PARTIALS = TILE * _PARTIAL
_BLOCK = LANES * LANES

# The columns of a tile's grid table.
_SCALE, _BIAS, _KEPT_SCALE, _KEPT_BIAS, _SCALE_BITS, _BIAS_BITS, _TABLE = (
    column * _COLUMN for column in range(7)
)


@inlined
def mlx_grid(low: Any, high: Any, top_code: int) -> Any:
    """MLX's scales and biases: the larger extreme is exact, and zero lies on the grid."""
    step = maximum((high - low) / top_code, 1e-7)
    from_low = absolute(low) > absolute(high)
    edge = select(from_low, low, high)
    step = select(from_low, step, step * -1.0)
    steps_to_zero = round_to_even(edge / step)
    at_zero = steps_to_zero == 0.0
    return select(at_zero, step, edge / steps_to_zero), select(at_zero, 0.0, edge)


@inlined
def _write_grids(table: Any, group: int, scale: Any, bias: Any, kind: int) -> None:
    scale_bits, kept_scale = narrow(scale, kind)
    bias_bits, kept_bias = narrow(bias, kind)
    store(table, _SCALE + 4 * group, scale)
    store(table, _BIAS + 4 * group, bias)
    store(table, _KEPT_SCALE + 4 * group, kept_scale)
    store(table, _KEPT_BIAS + 4 * group, kept_bias)
    store(table, _SCALE_BITS + 4 * group, scale_bits)
    store(table, _BIAS_BITS + 4 * group, bias_bits)


@inlined
def zero_point_grid(low: Any, high: Any, top_code: int, kind: int, grid: int) -> Any:
    """The scale's bits, the scale and the zero point, for a range that includes zero."""
    below, above = maximum(low * -1.0, 0.0), maximum(high, 0.0)
    if grid == SYMMETRIC:
        scale_bits, scale = stored_scales(maximum(below, above), top_code / 2, kind)
        zero = splat_like(scale, (top_code + 1) // 2)
    else:
        scale_bits, scale = stored_scales(rounded_in_range(below + above, kind), top_code, kind)
        zero = round_to_even(minimum(below / scale, top_code))
    return scale_bits, scale, zero


@inlined
def _write_zero_point_grids(
    table: Any, group: int, low: Any, high: Any, top_code: int, kind: int, grid: int
) -> None:
    """The bias columns get the zero point."""
    scale_bits, scale, zero = zero_point_grid(low, high, top_code, kind, grid)
    store(table, _SCALE + 4 * group, scale)
    store(table, _BIAS + 4 * group, zero)
    store(table, _SCALE_BITS + 4 * group, scale_bits)
    store(table, _BIAS_BITS + 4 * group, convert(zero, int32))


@inlined
def _biased_codes(even: Any, odd: Any, cells: Any, top_code: int) -> Any:
    """Pairs of codes in the low bits of each lane, and by how much the two values are missed."""
    step, edge, kept_step, kept_edge = cells
    # No quotient rounds below zero: the bias is an end of the range, or is 0 with every value
    # within half a step of it.
    shifted = minimum((even - edge) / step, top_code) + ROUNDER
    odd_code = minimum((odd - edge) / step, top_code) + ROUNDER - ROUNDER
    # MLX picks codes before it rounds the grid. The error is that of the stored grid.
    return (
        multiply_add(odd_code, top_code + 1, shifted),
        multiply_add(shifted - ROUNDER, kept_step, kept_edge) - even,
        multiply_add(odd_code, kept_step, kept_edge) - odd,
    )


@inlined
def _zero_point_codes(even: Any, odd: Any, cells: Any, top_code: int) -> Any:
    """As `_biased_codes`."""
    step, zero = cells[0], cells[1]
    origin, least, most = float32(ROUNDER) + zero, -zero, float32(top_code) - zero
    shifted = at_least(at_most(even / step, most), least) + origin
    odd_shifted = at_least(at_most(odd / step, most), least) + origin
    return (
        multiply_add(odd_shifted - ROUNDER, top_code + 1, shifted),
        (shifted - origin) * step - even,
        (odd_shifted - origin) * step - odd,
    )


@inlined
def _cell(table: Any, column: int, group: int) -> Any:
    return lane(load(table, column + 4 * group, float32, 1), 0)


@inlined
def _bits_cell(table: Any, column: int, group: int) -> Any:
    return lane(load(table, column + 4 * group, uint32, 1), 0)


@specialized(READ, WRITE, WRITE, WRITE)
def rtn_encoder(kind: int, bits: int, group_size: int, grid: int = BIASED) -> Kernel:
    """The kernel returns the sums of squared errors and of squared weights.

    In place of biases, a `ZERO_POINT` grid writes a byte for each group, and a `SYMMETRIC` nothing.
    """
    top_code = 2**bits - 1
    pick_codes = _biased_codes if grid == BIASED else _zero_point_codes
    pair_mask = 4**bits - 1
    group_bytes = group_size * (4 if kind == F32 else 2)
    pair_bytes = 2 * TILE * group_size

    def encode(source: Any, packed: Any, scales: Any, biases: Any) -> tuple[float, float]:
        lows, highs = scratch(_PARTIALS), scratch(_PARTIALS)
        table, pairs = scratch(_TABLE), scratch(pair_bytes)
        groups = source.size // group_bytes
        total_error = total_energy = splat(0.0, float64, _PAIRS)
        for first in range(0, groups, TILE):
            count, start = min(TILE, groups - first), first * group_size

            for group in range(count):
                some, others = load_sort_keys(source, start + group * group_size, kind)
                low, high = at_most(some, others), at_least(some, others)
                for offset in range(STEP, group_size, STEP):
                    some, others = load_sort_keys(source, start + group * group_size + offset, kind)
                    low = at_most(low, at_most(some, others))
                    high = at_least(high, at_least(some, others))
                store(lows, group * _PARTIAL, fold_min(low, LANES))
                store(highs, group * _PARTIAL, fold_max(high, LANES))

            # From here each lane is a group. Lanes past `count` hold leftovers that nothing reads.
            for group in range(0, count, LANES):
                least = load(lows, group * _PARTIAL, float32, _BLOCK)
                most = load(highs, group * _PARTIAL, float32, _BLOCK)
                lowest = from_sort_keys(pair_min(pair_min(pair_min(least))), kind)
                highest = from_sort_keys(pair_max(pair_max(pair_max(most))), kind)
                if grid == BIASED:
                    scale, bias = mlx_grid(lowest, highest, top_code)
                    _write_grids(table, group, scale, bias, kind)
                else:
                    _write_zero_point_grids(table, group, lowest, highest, top_code, kind, grid)

            error = energy = splat(0.0, float32, _PAIRS)
            for group in range(count):
                store_one(scales, first + group, _bits_cell(table, _SCALE_BITS, group), kind)
                bias_bits = _bits_cell(table, _BIAS_BITS, group)
                if grid == BIASED:
                    store_one(biases, first + group, bias_bits, kind)
                elif grid == ZERO_POINT:
                    store(biases, first + group, splat(bias_bits, uint8, 1))
                cells = (
                    _cell(table, _SCALE, group),
                    _cell(table, _BIAS, group),
                    _cell(table, _KEPT_SCALE, group),
                    _cell(table, _KEPT_BIAS, group),
                )
                for offset in range(0, group_size, STEP):
                    index = group * group_size + offset
                    even, odd = load_pairs(source, start + index, kind)
                    # This loop is long enough to hide the wait for the next tile.
                    prefetch_step(source, start + index + TILE * group_size, kind)
                    picked, even_miss, odd_miss = pick_codes(even, odd, cells, top_code)
                    store(pairs, 2 * index, picked)
                    error = error + multiply_add(even_miss, even_miss, odd_miss * odd_miss)
                    energy = energy + multiply_add(even, even, odd * odd)
            total_error = total_error + convert(error, float64)
            total_energy = total_energy + convert(energy, float64)

            for step_number in range(count * group_size // STEP):
                index = step_number * STEP
                codes = convert(load(pairs, 2 * index, uint32, _PAIRS) & pair_mask, uint16)
                stream = restride(squeeze(codes, bits), 8, bits)
                store(packed, ((start + index) >> 3) * bits, stream)
        return lane(fold_sum(total_error, 1), 0), lane(fold_sum(total_energy, 1), 0)

    return encode


@inlined
def _values(codes: Any, scale: Any, bias: Any, zero_points: bool) -> Any:
    levels = convert(codes, float32)
    return (levels - bias) * scale if zero_points else levels * scale + bias


@specialized(READ, READ, READ, WRITE)
def decoder(
    kind: int, bits: int, group_size: int, target: int, zero_points: bool = False
) -> Kernel:
    """With `zero_points`, the kernel takes a byte for each group in place of biases."""
    step_bytes = STEP * bits // 8
    group_bytes = group_size * bits // 8

    def decode(packed: Any, scales: Any, biases: Any, decoded: Any) -> None:
        for group in range(packed.size // group_bytes):
            scale = load_factor(scales, group, kind)
            if zero_points:
                bias = float32(lane(load(biases, group, uint8, 1), 0))
            else:
                bias = load_factor(biases, group, kind)
            for offset in range(0, group_size, STEP):
                index = group * group_size + offset
                stream = load(packed, (index >> 3) * bits, uint8, step_bytes)
                if bits == 4 and target == BF16:  # Most sources. Each byte is a pair already.
                    pairs = convert(stream, int32)
                    even = _values(pairs & 15, scale, bias, zero_points)
                    store_pairs(decoded, index, even, _values(pairs >> 4, scale, bias, zero_points))
                else:
                    codes = convert(spread(restride(stream, bits, 8), bits), int32)
                    store_run(decoded, index, _values(codes, scale, bias, zero_points), target)

    return decode
