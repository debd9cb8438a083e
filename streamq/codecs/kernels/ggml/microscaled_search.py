"""Chooses MXFP4's scale, which is a power of two."""

from typing import Any

from numba import float32, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import BLOCK_SCALE, LANES
from streamq.codecs.kernels.ggml.grids import power_of, reciprocal
from streamq.codecs.kernels.ggml.groups import peak_of, weigh
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.simd import absolute, bitcast, multiply_add, select, splat, store
from streamq.codecs.kernels.vector_type import maximum


@inlined
def _error(run: Any, byte: Any, geometry: Any, nearest: Any) -> Any:
    """In units of the scale squared, so that it cannot overflow."""
    values, weights, first, size = run
    inverse, error = reciprocal(power_of(byte)), splat(0.0, float32, LANES)
    for at in range(first, first + size):
        value = row(values, at)
        miss = nearest(value, inverse, geometry)[1] - value * inverse
        error = multiply_add(miss * row(weights, at), miss, error)
    return error


@inlined
def choose_microscaled(
    tile: Any, weights: Any, geometry: Any, plan: Any, _trials: Any, nearest: Any
) -> None:
    """The usual exponent can cut a quarter off the peak. The next one up is taken if better."""
    for group in range(geometry.block // geometry.group):
        run = tile, weights, group * geometry.group, geometry.group
        peak = absolute(peak_of(run))
        weigh(run, peak, plan)
        byte = maximum(bitcast(peak, uint32) >> 23, 3) - 2
        fine, coarse = (
            _error(run, byte, geometry, nearest),
            _error(run, byte + 1, geometry, nearest),
        )
        store(tile, ROW * (BLOCK_SCALE + group), select(coarse * 4.0 < fine, byte + 1, byte))
