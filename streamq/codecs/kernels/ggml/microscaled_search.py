"""Chooses MXFP4's scale, which is a power of two."""

from typing import Any

from numba import float32, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import BLOCK_SCALE, LANES
from streamq.codecs.kernels.ggml.grids import power_of
from streamq.codecs.kernels.ggml.groups import extremes, grid_error, weigh
from streamq.codecs.kernels.ggml.lanes import ROW
from streamq.codecs.kernels.simd import absolute, bitcast, select, splat, store
from streamq.codecs.kernels.vector_type import maximum


@inlined
def choose_microscaled(
    tile: Any, weights: Any, geometry: Any, plan: Any, _starts: Any, _steps: Any, nearest: Any
) -> None:
    """The usual exponent can cut a quarter off the peak. The next one up is taken if better."""
    low, high = extremes(tile, 0, geometry.group)
    peak, zero = maximum(absolute(low), absolute(high)), splat(0.0, float32, LANES)
    weigh(tile, weights, 0, geometry.group, peak, plan)
    byte = maximum(bitcast(peak, uint32) >> 23, 3) - 2
    fine = grid_error(tile, weights, 0, power_of(byte), zero, geometry, nearest)
    coarse = grid_error(tile, weights, 0, power_of(byte + 1), zero, geometry, nearest)
    store(tile, ROW * BLOCK_SCALE, select(coarse < fine, byte + 1, byte))
