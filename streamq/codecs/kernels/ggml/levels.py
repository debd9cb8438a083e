"""Codes and the levels that they mean, for each family.

`nearest_*` gives the code, in the low bits, and the level that is nearest to `value * inverse`.
"""

from typing import Any

from numba import float32, int32, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.minifloats import round_to_code
from streamq.codecs.kernels.simd import absolute, bitcast, convert, multiply_add, select, splat
from streamq.codecs.kernels.vector_type import maximum, minimum

_ROUNDER = 3 << 22  # As a float, adding it rounds to even and leaves the integer in the low bits.
_ROUNDER_BITS = 0x4B400000
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@inlined
def round_within(value: Any, inverse: Any, low: int, high: int, bias: int) -> Any:
    rounder, zero = float32(_ROUNDER + bias), _ROUNDER_BITS + bias
    # Clamping the bits as integers leaves the multipliers free, and tames NaN too.
    bits = bitcast(multiply_add(value, inverse, rounder), int32)
    bits = minimum(maximum(bits, zero + low), zero + high)
    return bitcast(bits, uint32), bitcast(bits, float32) - rounder


@inlined
def integer_of(code: Any, low: int, high: int, bias: int) -> Any:
    return convert(((code - (bias + low)) & (high - low)) + low, float32)


@inlined
def nearest_uniform(value: Any, inverse: Any, geometry: Any) -> Any:
    return round_within(value, inverse, geometry.low, geometry.high, geometry.bias)


@inlined
def uniform_level(code: Any, geometry: Any) -> Any:
    return integer_of(code, geometry.low, geometry.high, geometry.bias)


@inlined
def _look_up(code: Any, table: Any) -> Any:
    level = splat(table[0], float32, LANES)
    for n in range(1, 16):
        level = select((code & 15) == n, table[n], level)
    return level


@inlined
def nearest_nonlinear(value: Any, inverse: Any, _geometry: Any) -> Any:
    scaled = value * inverse
    code, level = splat(0, uint32, LANES), splat(_NONLINEAR[0], float32, LANES)
    for n in range(1, 16):
        above = scaled > (_NONLINEAR[n - 1] + _NONLINEAR[n]) / 2
        code, level = select(above, n, code), select(above, _NONLINEAR[n], level)
    return code, level


@inlined
def nonlinear_level(code: Any, _geometry: Any) -> Any:
    return _look_up(code, _NONLINEAR)


@inlined
def nearest_e2m1(value: Any, inverse: Any, _geometry: Any) -> Any:
    """Levels are doubled, as in ggml, so that every scale byte means a finite float32."""
    code, size = round_to_code(minimum(absolute(value) * inverse * 0.5, 6.0), 4)
    sign = bitcast(value, uint32) & 0x80000000
    return code | (sign >> 28), bitcast(bitcast(size + size, uint32) | sign, float32)


@inlined
def e2m1_level(code: Any, _geometry: Any) -> Any:
    return _look_up(code, _DOUBLED_E2M1)
