"""Scales in the weights' dtype, rounded step by step as compressed-tensors rounds them.

With its scales, and codes that are the nearest in float32, no value lands further off than there.
"""

from typing import Any

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.constants import BF16, F16
from streamq.codecs.kernels.floats import narrow
from streamq.codecs.kernels.simd import absolute, select
from streamq.codecs.kernels.vector_type import maximum


@inlined
def rounded_in_range(sizes: Any, kind: int) -> Any:
    """Rounded to `kind`, but for those that would overflow or lose digits to underflow."""
    rounded = narrow(sizes, kind)[1]
    return select(absolute(rounded - sizes) > sizes * 2.0**-8, sizes, rounded)


@inlined
def stored_scales(spans: Any, steps: float, kind: int) -> Any:
    """Bit patterns and values. None is zero, since runtimes divide by them."""
    least = 2.0**-133 if kind == BF16 else 2.0**-24 if kind == F16 else 2.0**-149
    epsilon = 2.0**-7 if kind == BF16 else 2.0**-10 if kind == F16 else 2.0**-23
    return narrow(select(spans == 0.0, epsilon, maximum(spans / steps, least)), kind)
