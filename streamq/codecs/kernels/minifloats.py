"""E2M1 and E4M3fn codes, to and from float32 vectors. `bits` is a constant that says which."""

from typing import Any

from numba import float32, uint8, uint16, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.constants import F16, RUN
from streamq.codecs.kernels.floats import widen
from streamq.codecs.kernels.simd import bitcast, convert, load, store
from streamq.codecs.kernels.vector_type import maximum

E4M3_GAIN = 2.0**8  # From the bias of fp16 to that of E4M3.
_HALF_RUN = RUN // 2


@inlined
def round_to_code(sizes: Any, bits: int) -> Any:
    """Round values that are not negative, ties to even, with no upper limit.

    Gives words with the code in their low byte, and the values that the codes mean.
    """
    dropped = 22 if bits == 4 else 20  # Of float32's 23 fraction bits.
    least_normal = (127 if bits == 4 else 121) << 23
    power = maximum(bitcast(sizes, uint32) & 0x7F800000, least_normal)
    # A float whose last place is the format's step here, and whose low byte counts the codes
    # of lower exponents. One addition then both rounds and encodes.
    rounder = power + (power >> dropped) + ((dropped << 23) - (least_normal >> dropped))
    total = sizes + bitcast(rounder, float32)
    return bitcast(total, uint32), total - bitcast(rounder, float32)


@inlined
def _widen_fields(fields: Any) -> Any:
    """As fp16 with the same fields, which has the same subnormals and only another bias."""
    # The sum moves the sign up one bit, or else fills the exponent of a NaN.
    return widen(fields + ((fields + 0x80) & 0x4000), F16)


@inlined
def widen_e4m3(codes: Any) -> Any:
    return _widen_fields(convert(codes, uint16) << 7) * E4M3_GAIN


@inlined
def load_e4m3_pairs(codes: Any, index: int) -> Any:
    """A step of values over `E4M3_GAIN`: those at even places, and those at odd places."""
    pairs = load(codes, index, uint16, RUN)
    return _widen_fields((pairs << 7) & 0x7F80), _widen_fields((pairs >> 1) & 0x7F80)


@inlined
def load_codes(packed: Any, index: int, bits: int) -> Any:
    """The values of a run of codes."""
    if bits == 8:
        return widen_e4m3(load(packed, index, uint8, RUN))
    pairs = convert(load(packed, index >> 1, uint8, _HALF_RUN), uint32)
    codes = bitcast((pairs | (pairs << 12)) & 0x000F000F, uint16)
    return widen(((codes << 9) | (codes << 12)) & 0x8E00, F16) * 2.0**14


@inlined
def store_codes(packed: Any, index: int, words: Any, bits: int) -> None:
    """Pack a run of codes from the low bytes of `words`."""
    codes = convert(words, uint8)
    if bits == 8:
        store(packed, index, codes)
    else:
        pairs = bitcast(codes, uint16)
        store(packed, index >> 1, convert(pairs | (pairs >> 4), uint8))
