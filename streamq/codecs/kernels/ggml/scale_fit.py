"""Fits one scale to some rows: to a group's values, or to the scales of a block's groups."""

from typing import Any

from numba import float32, int64

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.ggml.grids import keep_half, reciprocal
from streamq.codecs.kernels.ggml.groups import level_sums, peak_of
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.ggml.levels import nearest_multiple
from streamq.codecs.kernels.simd import absolute, select, splat, store

_FINEST = 0.4  # Of the first start's scale. IQ4 has no level at zero, so its fits could go lower.


@inlined
def fit_scale(run: Any, peak: Any, starts: Any, fits: int, geometry: Any, nearest: Any) -> Any:
    """Put the peak on each start, round, and refit by least squares. Further fits polish the best.

    Gives the best scale and its stiffness: moving it by d adds stiffness * d^2 to the error.
    """
    zero = best_gain = stiffness = splat(0.0, float32, LANES)
    best, per_peak = peak / starts[0, 0], reciprocal(peak)
    finest = absolute(best) * _FINEST
    for n in range(fits):
        inverse = per_peak * starts[n, 0] if n < len(starts) else reciprocal(best)
        _, squares, products = level_sums(run, inverse, zero, geometry, nearest)
        scale = products / squares
        gain = scale * products  # How much less error there is than with a scale of zero.
        better = (gain > best_gain) & (absolute(scale) > finest)
        best, best_gain = select(better, scale, best), select(better, gain, best_gain)
        stiffness = select(better, squares, stiffness)
    return best, stiffness


@inlined
def keep_multiples(
    tile: Any, weights: Any, field: int, first: int, reaches: Any, geometry: Any
) -> Any:
    """Round a row for each group to multiples of one fp16 unit, which is stored and returned.

    Under an imatrix, this fit is what lets the group that matters most keep its exact scale.
    """
    groups = geometry.block // geometry.group
    run = tile, weights, int64(first), groups
    fitted, _ = fit_scale(run, peak_of(run), reaches, len(reaches), geometry, nearest_multiple)
    unit = keep_half(tile, field, fitted)
    inverse = reciprocal(unit)
    for at in range(first, first + groups):
        store(tile, ROW * at, nearest_multiple(row(tile, at), inverse, geometry)[0])
    return unit
