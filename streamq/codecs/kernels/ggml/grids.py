"""A group's grid, value = scale * level + offset, to and from the fields that store it."""

from typing import Any

from numba import float32, uint16, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.constants import F16
from streamq.codecs.kernels.floats import narrow, widen
from streamq.codecs.kernels.ggml.geometry import (
    BLOCK_OFFSET,
    BLOCK_SCALE,
    LANES,
    SUB_OFFSETS,
    SUB_SCALES,
)
from streamq.codecs.kernels.ggml.lanes import ROW, bits_row
from streamq.codecs.kernels.ggml.levels import multiple_of
from streamq.codecs.kernels.simd import absolute, bitcast, convert, select, splat, store

_LEAST_INVERTIBLE = 2.0**-127
_UNDER_HALF_A_STEP = 0.98 * 2.0**-25  # Of fp16's subnormals.


@inlined
def reciprocal(scale: Any) -> Any:
    """Zero for zero, and never infinite."""
    return select(absolute(scale) < _LEAST_INVERTIBLE, 0.0, splat(1.0, float32, LANES) / scale)


@inlined
def keep_half(fields: Any, field: int, value: Any) -> Any:
    """Store as fp16, and give what was stored. Subnormals round outwards, or they would clip."""
    outwards = select(value < 0.0, value - _UNDER_HALF_A_STEP, value + _UNDER_HALF_A_STEP)
    bits, kept = narrow(outwards, F16)
    store(fields, ROW * field, bits)
    return kept


@inlined
def _factor(fields: Any, field: int, sub_field: int, group: int, geometry: Any) -> Any:
    half = bits_row(fields, field if geometry.sub_high else field + group)
    factor = widen(convert(half, uint16), F16)
    if geometry.sub_high:
        return factor * multiple_of(bits_row(fields, sub_field + group), geometry)
    return factor


@inlined
def centered_grid(fields: Any, group: int, geometry: Any) -> Any:
    # Adding -0 changes nothing, not even the sign of a zero, so the compiler drops it.
    return _factor(fields, BLOCK_SCALE, SUB_SCALES, group, geometry), splat(-0.0, float32, LANES)


@inlined
def offset_grid(fields: Any, group: int, geometry: Any) -> Any:
    offset = _factor(fields, BLOCK_OFFSET, SUB_OFFSETS, group, geometry)
    scale = _factor(fields, BLOCK_SCALE, SUB_SCALES, group, geometry)
    return scale, offset * -1.0 if geometry.sub_high else offset


@inlined
def power_of(byte: Any) -> Any:
    """2^(byte - 128)."""
    subnormal = splat(1 << 21, uint32, LANES) << (byte & 1)
    return bitcast(select(byte < 2, subnormal, (byte - 1) << 23), float32)


@inlined
def microscaled_grid(fields: Any, group: int, _geometry: Any) -> Any:
    return power_of(bits_row(fields, BLOCK_SCALE + group)), splat(-0.0, float32, LANES)
