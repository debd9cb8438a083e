"""BF16, F16 and F32 in memory, as float32 vectors. `kind` is a constant, so its branches vanish."""

from typing import Any

from numba import float32, uint16, uint32

from streamq.codecs.kernels.compiler import has_feature, inlined, is_arm
from streamq.codecs.kernels.constants import BF16, F16, F32, RUN, STEP
from streamq.codecs.kernels.simd import (
    absolute,
    bitcast,
    convert,
    lane,
    load,
    prefetch,
    select,
    splat,
    store,
    unzip,
    widen_half_natively,
)
from streamq.codecs.kernels.vector_type import minimum

_HALF_STEP = STEP // 2
_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL_HALF = 2.0**-14
_NAN = float("nan")


@inlined
def _widen_half_by_hand(halves: Any) -> Any:
    bits = convert(halves, uint32)
    magnitude = (bits & 0x7FFF) << 13
    normal = magnitude + _REBIAS
    subnormal = bitcast(normal + (1 << 23), float32) - _SMALLEST_NORMAL_HALF
    result = select(magnitude < (1 << 23), bitcast(subnormal, uint32), normal)
    result = select(magnitude > (0x7BFF << 13), normal + _REBIAS, result)
    return bitcast(result | ((bits & 0x8000) << 16), float32)


# Without the instruction LLVM would call a library function that numba does not link.
_widen_half = widen_half_natively if is_arm() or has_feature("f16c") else _widen_half_by_hand


@inlined
def _narrow_to_half(values: Any) -> Any:
    size = absolute(values)
    bits = bitcast(size, uint32)
    normal = (bits - _REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = bitcast(size + 0.5, uint32) - 0x3F000000  # The addition does the rounding.
    result = minimum(select(size < _SMALLEST_NORMAL_HALF, subnormal, normal), 0x7C00)
    return convert(result | ((bitcast(values, uint32) >> 16) & 0x8000), uint16)


@inlined
def widen(bits: Any, kind: int) -> Any:
    if kind == F16:
        return _widen_half(bits)
    return bitcast(convert(bits, uint32) << 16, float32)


@inlined
def load_pairs(data: Any, index: int, kind: int) -> Any:
    """A step of values: those at even places, and those at odd places."""
    if kind == BF16:
        words = load(data, 2 * index, uint32, _HALF_STEP)
        return bitcast(words << 16, float32), bitcast(words & 0xFFFF0000, float32)
    if kind == F16:
        return unzip(_widen_half(load(data, 2 * index, uint16, STEP)))
    return unzip(load(data, 4 * index, float32, STEP))


@inlined
def load_run(data: Any, index: int, kind: int) -> Any:
    if kind == F32:
        return load(data, 4 * index, float32, RUN)
    return widen(load(data, 2 * index, uint16, RUN), kind)


@inlined
def prefetch_step(data: Any, index: int, kind: int) -> None:
    if kind == F32:
        prefetch(data, 4 * index)
        prefetch(data, 4 * (index + _HALF_STEP))
    else:
        prefetch(data, 2 * index)


@inlined
def load_sort_keys(data: Any, index: int, kind: int) -> Any:
    """A step of values, in any order, as two vectors that compare as the values do.

    A 16-bit float in the top half of a float32 keeps its order, whatever is in the lower half.
    """
    if kind == F32:
        middle = 4 * (index + _HALF_STEP)
        return load(data, 4 * index, float32, _HALF_STEP), load(data, middle, float32, _HALF_STEP)
    words = load(data, 2 * index, uint32, _HALF_STEP)
    return bitcast(words << 16, float32), bitcast(words, float32)


@inlined
def from_sort_keys(keys: Any, kind: int) -> Any:
    if kind == F32:
        return keys
    return widen(convert(bitcast(keys, uint32) >> 16, uint16), kind)


@inlined
def load_one(data: Any, index: int, kind: int) -> Any:
    if kind == F32:
        return lane(load(data, 4 * index, float32, 1), 0)
    return lane(widen(load(data, 2 * index, uint16, 1), kind), 0)


@inlined
def load_factor(data: Any, index: int, kind: int) -> Any:
    """One value, and a NaN without its payload, which rounding to BF16 could carry into zero."""
    value = load_one(data, index, kind)
    return value if kind == BF16 or value == value else float32(_NAN)


@inlined
def _round_top_half(bits: Any) -> Any:
    return bits + 0x7FFF + ((bits >> 16) & 1)


@inlined
def narrow(values: Any, kind: int) -> Any:
    """Round to `kind`, ties to even. Gives the stored bit patterns and the values they mean."""
    bits = bitcast(values, uint32)
    if kind == F32:
        return bits, values
    if kind == F16:
        halves = _narrow_to_half(values)
        return convert(halves, uint32), _widen_half(halves)
    top = _round_top_half(bits) >> 16
    return top, bitcast(top << 16, float32)


@inlined
def store_one(data: Any, index: int, bits: int, kind: int) -> None:
    if kind == F32:
        store(data, 4 * index, splat(bits, uint32, 1))
    else:
        store(data, 2 * index, splat(bits, uint16, 1))


@inlined
def store_exact_run(data: Any, index: int, values: Any, kind: int) -> None:
    """Store any number of values as F32 or BF16, which must hold them exactly."""
    if kind == F32:
        store(data, 4 * index, values)
    else:
        store(data, 2 * index, convert(bitcast(values, uint32) >> 16, uint16))


@inlined
def store_run(data: Any, index: int, values: Any, kind: int) -> None:
    """Store any number of values as F32 or BF16, ties to even."""
    store_exact_run(data, index, narrow(values, kind)[1], kind)


@inlined
def store_exact_pairs(data: Any, index: int, even: Any, odd: Any) -> None:
    """Store the top half of each word as BF16. Unlike a run, no value moves between lanes."""
    store(data, 2 * index, (bitcast(even, uint32) >> 16) | (bitcast(odd, uint32) & 0xFFFF0000))


@inlined
def store_pairs(data: Any, index: int, even: Any, odd: Any) -> None:
    """Store the values at even and at odd places as BF16, ties to even."""
    store_exact_pairs(
        data, index, _round_top_half(bitcast(even, uint32)), _round_top_half(bitcast(odd, uint32))
    )
