"""Codes and the levels that they mean, for each family.

`nearest_*` gives the code, in the low bits, and the level that is nearest to `value * inverse`.
"""

from typing import Any

from numba import float32, int32, uint16, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.constants import F16
from streamq.codecs.kernels.floats import widen
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.minifloats import round_to_code
from streamq.codecs.kernels.simd import (
    absolute,
    bitcast,
    convert,
    multiply_add,
    round_to_even,
    splat,
)
from streamq.codecs.kernels.vector_type import maximum, minimum

_ROUNDER = 3 << 22  # As a float, adding it rounds to even and leaves the integer in the low bits.
_ROUNDER_BITS = 0x4B400000

# Polynomials vectorize on every CPU, and a table of 16 does not. Highest power first.
# Of code - 8, this one rounds to exactly IQ4's levels:
# -127 -104 -83 -65 -49 -35 -22 -10 1 13 25 38 53 69 89 113.
_LEVEL = (1.58604586e-3, 8.1839792e-2, -1.68122022e-2, 11.4398107, 1.43298854)
# This one rounds to code - 8. It misses the midpoints by little: 0.35% more squared error.
_CODE = (8.4685235e-11, 3.2274512e-11, -2.7552329e-6, -4.7578361e-6, 8.5212258e-2, -0.11256043)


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
def nearest_multiple(value: Any, inverse: Any, geometry: Any) -> Any:
    """For sub-scales and sub-offsets, which are multiples of their block's unit."""
    return round_within(value, inverse, geometry.sub_low, geometry.sub_high, geometry.sub_bias)


@inlined
def multiple_of(code: Any, geometry: Any) -> Any:
    return integer_of(code, geometry.sub_low, geometry.sub_high, geometry.sub_bias)


@inlined
def uniform_level(code: Any, geometry: Any) -> Any:
    return integer_of(code, geometry.low, geometry.high, geometry.bias)


@inlined
def _polynomial(coefficients: Any, x: Any) -> Any:
    result = splat(coefficients[0], float32, LANES)
    for coefficient in coefficients[1:]:
        result = multiply_add(result, x, coefficient)
    return result


@inlined
def nearest_nonlinear(value: Any, inverse: Any, _geometry: Any) -> Any:
    scaled = minimum(maximum(value * inverse, -127.0), 113.0)
    code = _polynomial(_CODE, scaled) + (_ROUNDER + 8)
    return bitcast(code, uint32), round_to_even(_polynomial(_LEVEL, code - (_ROUNDER + 8)))


@inlined
def nonlinear_level(code: Any, _geometry: Any) -> Any:
    return round_to_even(_polynomial(_LEVEL, integer_of(code, -8, 7, 8)))


@inlined
def nearest_e2m1(value: Any, inverse: Any, _geometry: Any) -> Any:
    """Levels are doubled, as in ggml, so that every scale byte means a finite float32."""
    code, size = round_to_code(minimum(absolute(value) * inverse * 0.5, 6.0), 4)
    sign = bitcast(value, uint32) & 0x80000000
    return code | (sign >> 28), bitcast(bitcast(size + size, uint32) | sign, float32)


@inlined
def e2m1_level(code: Any, _geometry: Any) -> Any:
    """Through fp16 with the same fields. The addition turns -0 into 0, as ggml has it."""
    return widen(convert(((code & 7) << 9) | ((code & 8) << 12), uint16), F16) * 2.0**15 + 0.0
