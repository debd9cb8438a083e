"""Chooses the grids of types with an offset: value = scale * level + offset."""

from typing import Any

from numba import float32, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import (
    BLOCK_OFFSET,
    BLOCK_SCALE,
    LANES,
    SUB_OFFSETS,
    SUB_SCALES,
)
from streamq.codecs.kernels.ggml.grids import keep_half, reciprocal
from streamq.codecs.kernels.ggml.groups import INFINITY, extremes, grid_error, level_sums, weigh
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.ggml.levels import round_within
from streamq.codecs.kernels.simd import absolute, scratch, select, splat, store
from streamq.codecs.kernels.vector_type import maximum, minimum

_PIVOT_BYTES = 16 * ROW
_ROUNDING_NOISE = 2.0**-19  # A variance under this share of the squares means nothing in float32.


@inlined
def _refit(sums: Any, total: Any, moment: Any, never_positive: bool) -> Any:
    """The least-squares grid, the error that it saves on the mean alone, and the mean level."""
    levels, squares, products = sums
    per_total = reciprocal(total)
    pivot, mean = levels * per_total, moment * per_total
    variance, covariance = squares - levels * pivot, products - moment * pivot
    scale = select(variance > squares * _ROUNDING_NOISE, covariance / variance, 0.0)
    offset, gain = mean - scale * pivot, scale * covariance
    if never_positive:
        pinned, through_zero = offset > 0.0, products / squares
        scale, offset = select(pinned, through_zero, scale), select(pinned, 0.0, offset)
        gain = select(pinned, through_zero * products - moment * mean, gain)
    return scale, offset, select(scale > 0.0, gain, -INFINITY), pivot


@inlined
def choose_offset(
    tile: Any, weights: Any, geometry: Any, plan: Any, starts: Any, steps: Any, nearest: Any
) -> None:
    """A start is the two levels to put a group's extremes on.

    A step is what to add to a fitted sub-scale, and then to the sub-offset that suits it.
    """
    size, groups, pivots = geometry.group, geometry.block // geometry.group, scratch(_PIVOT_BYTES)
    zero = widest = deepest = splat(0.0, float32, LANES)
    for group in range(groups):
        low, high = extremes(tile, group * size, size)
        total = moment = zero
        if groups > 1:
            low = minimum(low, 0.0)  # Sub-offsets have no sign.
        if plan.fits or groups > 1:
            peak = maximum(absolute(low), high)
            total, moment = weigh(tile, weights, group * size, size, peak, plan)
        scale, offset = (high - low) / geometry.high, low
        gain, pivot, per_range = zero - INFINITY, zero + geometry.high / 2, reciprocal(high - low)
        for n in range(plan.fits):
            if n < len(starts):
                span = starts[n, 1] - starts[n, 0]
                inverse, base = per_range * span, low - (high - low) * (starts[n, 0] / span)
            else:
                inverse, base = reciprocal(scale), offset
            sums = level_sums(tile, weights, group * size, inverse, base, geometry, nearest)
            fit = _refit(sums, total, moment, groups > 1)
            better = fit[2] > gain
            scale, offset = select(better, fit[0], scale), select(better, fit[1], offset)
            gain, pivot = select(better, fit[2], gain), select(better, fit[3], pivot)
        store(tile, ROW * (SUB_SCALES + group), scale)
        store(tile, ROW * (SUB_OFFSETS + group), offset)
        store(pivots, ROW * group, pivot)
        widest, deepest = maximum(scale, widest), maximum(zero - offset, deepest)

    # Whenever a scale is rounded, the offset moves so that the grid turns about its mean level.
    unit = keep_half(tile, BLOCK_SCALE, widest / plan.reach)
    if groups == 1:
        keep_half(tile, BLOCK_OFFSET, row(tile, SUB_OFFSETS) + (widest - unit) * row(pivots, 0))
        return
    depth_unit = keep_half(tile, BLOCK_OFFSET, deepest / plan.reach)
    per_unit, per_depth, one = reciprocal(unit), reciprocal(depth_unit), zero + 1.0
    for group in range(groups):
        scale, offset = row(tile, SUB_SCALES + group), row(tile, SUB_OFFSETS + group)
        scale_code = depth_code = splat(0, uint32, LANES)
        least = zero + INFINITY
        for n in range(len(steps)):
            width = round_within(scale * per_unit + steps[n, 0], one, 0, geometry.sub_high, 0)
            tried = unit * width[1]
            wanted = ((tried - scale) * row(pivots, group) - offset) * per_depth
            depth = round_within(wanted + steps[n, 1], one, 0, geometry.sub_high, 0)
            base = zero - depth_unit * depth[1]
            error = grid_error(tile, weights, group * size, tried, base, geometry, nearest)
            better = error < least
            least = select(better, error, least)
            scale_code = select(better, width[0], scale_code)
            depth_code = select(better, depth[0], depth_code)
        store(tile, ROW * (SUB_SCALES + group), scale_code)
        store(tile, ROW * (SUB_OFFSETS + group), depth_code)
