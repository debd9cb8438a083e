"""Rounds one float type to another."""

from typing import Any

from numba import float32, float64, uint16

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, specialized
from streamq.codecs.kernels.constants import F32
from streamq.codecs.kernels.floats import load_run, narrow
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.simd import convert, fold_sum, lane, multiply_add, splat, store

_SPAN = 64 * LANES  # Values whose sums are kept in float32.


@specialized(READ, WRITE)
def caster(kind: int, target: int) -> Kernel:
    """The kernel takes whole vectors, and returns the sums of squared errors and values."""
    width = 4 if kind == F32 else 2

    def cast(source: Any, out: Any) -> tuple[float, float]:
        count = source.size // width
        total_error = total_energy = splat(0.0, float64, LANES)
        for first in range(0, count, _SPAN):
            error = energy = splat(0.0, float32, LANES)
            for index in range(first, min(first + _SPAN, count), LANES):
                values = load_run(source, index, kind)
                bits, kept = narrow(values, target)
                if target == F32:
                    store(out, 4 * index, bits)
                else:
                    store(out, 2 * index, convert(bits, uint16))
                error = multiply_add(kept - values, kept - values, error)
                energy = multiply_add(values, values, energy)
            total_error = total_error + convert(error, float64)
            total_energy = total_energy + convert(energy, float64)
        return lane(fold_sum(total_error, 1), 0), lane(fold_sum(total_energy, 1), 0)

    return cast
