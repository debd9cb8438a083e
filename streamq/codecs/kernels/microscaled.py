"""Kernels of the float codecs: value = code * scale, for each group.

Like the affine encoder, this one takes a tile through short loops: peaks, scales, codes.
"""

from typing import Any

from numba import float32, float64, uint8, uint32

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, inlined, specialized
from streamq.codecs.kernels.constants import (
    E4M3_ALONE,
    F32,
    POWER_ABOVE,
    POWER_BELOW,
    POWER_NEAR,
    RUN,
)
from streamq.codecs.kernels.floats import (
    load_one,
    load_run,
    prefetch_step,
    store_exact_run,
    store_run,
)
from streamq.codecs.kernels.minifloats import load_codes, round_to_code, store_codes, widen_e4m3
from streamq.codecs.kernels.simd import (
    absolute,
    bitcast,
    convert,
    fold_max,
    fold_sum,
    lane,
    load,
    multiply_add,
    pair_max,
    scratch,
    select,
    splat,
    store,
)
from streamq.codecs.kernels.stored_scales import rounded_in_range
from streamq.codecs.kernels.vector_type import maximum, minimum

TILE = 64  # Groups.
LANES = 8
_COLUMN = 4 * TILE  # Bytes of one float32 for each group of a tile.
_PARTIAL = 4 * LANES  # Bytes of one group's partial maxima.
_PARTIALS = TILE * _PARTIAL
_BLOCK = LANES * LANES
_INFINITY = float("inf")


@inlined
def _power_scales(peaks: Any, bits: int, rule: int) -> Any:
    """Bytes, values and inverses."""
    # The largest codes are 1.5 * 2^2 and 1.75 * 2^8. A greater fraction carries into the exponent.
    fraction, exponent = (0x400000, 2) if bits == 4 else (0x600000, 8)
    carry = 0x7FFFFF - fraction
    if rule == POWER_NEAR:  # From 1.75 up, at either width.
        carry = 0x200000
    elif rule == POWER_BELOW:
        carry, peaks = 0, select(peaks == 0.0, 2.0, peaks)  # AutoRound's choice for zeros.
    powers = (bitcast(peaks, uint32) + carry) >> 23
    stored = maximum(powers, exponent) - exponent
    inverses = bitcast((splat(254, uint32, LANES) - stored) << 23, float32)
    return convert(stored, uint8), bitcast(maximum(stored << 23, 1 << 22), float32), inverses


@inlined
def _e4m3_scales(peaks: Any) -> Any:
    """Bytes, values and divisors. A scale past 448 becomes NaN, where MLX would clip the group."""
    words, _ = round_to_code(minimum(peaks / 6.0, 480.0), 8)
    stored = convert(words, uint8)
    values = widen_e4m3(stored)
    return stored, values, select(values == 0.0, _INFINITY, values)


@inlined
def _e4m3_scales_over(global_scale: Any, peaks: Any, kind: int) -> Any:
    """As `_e4m3_scales`, but none is zero, since runtimes divide by them."""
    wanted = rounded_in_range(peaks / 6.0, kind) * global_scale
    stored = convert(round_to_code(maximum(minimum(wanted, 480.0), 2.0**-9), 8)[0], uint8)
    values = widen_e4m3(stored) / global_scale
    return stored, values, values


@specialized(READ, WRITE, WRITE, float32)
def float_encoder(kind: int, bits: int, group_size: int, rule: int) -> Kernel:
    """The kernel returns the sums of squared errors and of squared weights."""
    group_bytes = group_size * (4 if kind == F32 else 2)
    powers, clips = rule < E4M3_ALONE, rule != POWER_ABOVE
    largest = 6.0 if bits == 4 else 448.0
    keeps_minus_zero = bits == 8 and rule != POWER_BELOW  # As each peer does.

    def encode(source: Any, packed: Any, scales: Any, global_scale: Any) -> tuple[float, float]:
        partials, stored = scratch(_PARTIALS), scratch(TILE)
        steps, factors = scratch(_COLUMN), scratch(_COLUMN)
        groups = source.size // group_bytes
        total_error = total_energy = splat(0.0, float64, RUN)
        for first in range(0, groups, TILE):
            count, start = min(TILE, groups - first), first * group_size

            for group in range(count):
                index = start + group * group_size
                peak = absolute(load_run(source, index, kind))
                for offset in range(RUN, group_size, RUN):
                    peak = maximum(peak, absolute(load_run(source, index + offset, kind)))
                store(partials, group * _PARTIAL, fold_max(peak, LANES))

            # From here each lane is a group. Lanes past `count` hold leftovers that nothing reads.
            for group in range(0, count, LANES):
                block = load(partials, group * _PARTIAL, float32, _BLOCK)
                peaks = pair_max(pair_max(pair_max(block)))
                if powers:
                    chosen = _power_scales(peaks, bits, rule)
                elif rule == E4M3_ALONE:
                    chosen = _e4m3_scales(peaks)
                else:
                    chosen = _e4m3_scales_over(global_scale, peaks, kind)
                store(stored, group, chosen[0])
                store(steps, 4 * group, chosen[1])
                store(factors, 4 * group, chosen[2])

            error = energy = splat(0.0, float32, RUN)
            for group in range(count):
                store(scales, first + group, load(stored, group, uint8, 1))
                step, factor = load_one(steps, group, F32), load_one(factors, group, F32)
                prefetch_step(source, start + (group + TILE) * group_size, kind)
                for offset in range(0, group_size, RUN):
                    index = start + group * group_size + offset
                    values = load_run(source, index, kind)
                    scaled = values * factor if powers else values / factor
                    sizes = minimum(absolute(scaled), largest) if clips else absolute(scaled)
                    words, kept = round_to_code(sizes, bits)
                    signs = bitcast(scaled if keeps_minus_zero else scaled + 0.0, uint32) >> 31
                    store_codes(packed, index, words | (signs << (bits - 1)), bits)
                    # Not fused: a product that overflows when decoded must reach the sum.
                    miss = kept * step - absolute(values)
                    error = multiply_add(miss, miss, error)
                    energy = multiply_add(values, values, energy)
            total_error = total_error + convert(error, float64)
            total_energy = total_energy + convert(energy, float64)
        return lane(fold_sum(total_error, 1), 0), lane(fold_sum(total_energy, 1), 0)

    return encode


@specialized(READ, READ, READ, WRITE)
def float_decoder(bits: int, group_size: int, target: int, any_scales: bool = False) -> Kernel:
    """The kernel takes the float32 value of each of the 256 scale bytes."""
    exact = bits == 4 and not any_scales  # At most six significant bits, and none under 2^-128.

    def decode(packed: Any, scales: Any, scale_values: Any, decoded: Any) -> None:
        for group in range(scales.size):
            scale = load_one(scale_values, lane(load(scales, group, uint8, 1), 0), F32)
            for offset in range(0, group_size, RUN):
                index = group * group_size + offset
                values = load_codes(packed, index, bits) * scale
                if exact:
                    store_exact_run(decoded, index, values, target)
                else:
                    store_run(decoded, index, values, target)

    return decode
