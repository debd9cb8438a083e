"""Chooses the grids of types with an offset: value = scale * level + offset."""

from typing import Any

from numba import float32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import (
    BLOCK_OFFSET,
    BLOCK_SCALE,
    LANES,
    SPARE,
    SUB_OFFSETS,
    SUB_SCALES,
)
from streamq.codecs.kernels.ggml.grids import keep_half, reciprocal
from streamq.codecs.kernels.ggml.groups import extremes, level_sums, weigh
from streamq.codecs.kernels.ggml.lanes import ROW, bits_row, row
from streamq.codecs.kernels.ggml.levels import multiple_of
from streamq.codecs.kernels.ggml.scale_fit import keep_multiples
from streamq.codecs.kernels.simd import absolute, select, splat, store
from streamq.codecs.kernels.vector_type import maximum, minimum

_INFINITY, _LARGEST_HALF = float("inf"), 65504.0
_PIVOTS, _CENTERS = SPARE, SPARE + 16  # For each group: a level, and the value to keep it at.
_ROUNDING_NOISE = 2.0**-19  # A variance under this share of the squares means nothing in float32.


@inlined
def _refit(sums: Any, total: Any, moment: Any, never_positive: bool) -> Any:
    """The least-squares grid, the error it saves on the mean, its pivot and its stiffness.

    The pivot is the mean level. Turning the grid about it by d adds stiffness * d^2 to the error.
    """
    levels, squares, products = sums
    per_total = reciprocal(total)
    pivot, mean = levels * per_total, moment * per_total
    variance, covariance = squares - levels * pivot, products - moment * pivot
    noise = squares * _ROUNDING_NOISE
    scale = select(variance > noise, covariance / variance, 0.0)
    offset, gain, stiffness = mean - scale * pivot, scale * covariance, maximum(variance, noise)
    if never_positive:
        pinned, through_zero = offset > 0.0, products / squares
        scale, offset = select(pinned, through_zero, scale), select(pinned, 0.0, offset)
        gain = select(pinned, through_zero * products - moment * mean, gain)
        pivot, stiffness = select(pinned, 0.0, pivot), select(pinned, squares, stiffness)
    else:
        gain = select(absolute(offset) < _LARGEST_HALF, gain, -_INFINITY)
    return scale, offset, select(scale > 0.0, gain, -_INFINITY), pivot, stiffness


@inlined
def _fit_grid(run: Any, geometry: Any, plan: Any, starts: Any, nearest: Any) -> Any:
    """Put the extremes on each start, round, and refit. Further fits polish the best."""
    low, high = extremes(run)
    zero = stiffness = splat(0.0, float32, LANES)
    never_positive = geometry.sub_high > 0  # Sub-offsets have no sign.
    if never_positive:
        low = minimum(low, 0.0)
    total, moment = weigh(run, maximum(absolute(low), high), plan)
    scale, offset, per_range = (high - low) / geometry.high, low, reciprocal(high - low)
    gain, pivot = zero - _INFINITY, zero + geometry.high / 2
    for n in range(plan.fits):
        if n < len(starts):
            span = starts[n, 1] - starts[n, 0]
            inverse, base = per_range * span, low - (high - low) * (starts[n, 0] / span)
        else:
            inverse, base = reciprocal(scale), offset
        fit = _refit(
            level_sums(run, inverse, base, geometry, nearest), total, moment, never_positive
        )
        better = fit[2] > gain
        scale, offset = select(better, fit[0], scale), select(better, fit[1], offset)
        gain, pivot = select(better, fit[2], gain), select(better, fit[3], pivot)
        stiffness = select(better, fit[4], stiffness)
    return scale, offset, pivot, stiffness, total


@inlined
def choose_offset(
    tile: Any, weights: Any, geometry: Any, plan: Any, trials: Any, nearest: Any
) -> None:
    """Whenever a scale is rounded, the offset moves so that the grid turns about its pivot."""
    starts, reaches = trials
    size, groups = geometry.group, geometry.block // geometry.group
    if not plan.fits:  # Never with sub-scales. Rounding is so quick that more steps show.
        for group in range(groups):
            low, high = extremes((tile, weights, group * size, size))
            keep_half(tile, BLOCK_SCALE + group, (high - low) * (1.0 / geometry.high))
            keep_half(tile, BLOCK_OFFSET + group, low)
        return
    for group in range(groups):
        run = tile, weights, group * size, size
        scale, offset, pivot, stiffness, total = _fit_grid(run, geometry, plan, starts, nearest)
        if not geometry.sub_high:
            kept = keep_half(tile, BLOCK_SCALE + group, scale)
            keep_half(tile, BLOCK_OFFSET + group, offset + (scale - kept) * pivot)
            continue
        store(tile, ROW * (SUB_SCALES + group), scale)
        store(weights, ROW * (SUB_SCALES + group), stiffness)
        store(weights, ROW * (SUB_OFFSETS + group), total)
        store(tile, ROW * (_PIVOTS + group), pivot)
        store(tile, ROW * (_CENTERS + group), offset + scale * pivot)
    if not geometry.sub_high:
        return

    unit = keep_multiples(tile, weights, BLOCK_SCALE, SUB_SCALES, reaches, geometry)
    for group in range(groups):
        scale = unit * multiple_of(bits_row(tile, SUB_SCALES + group), geometry)
        negated = scale * row(tile, _PIVOTS + group) - row(tile, _CENTERS + group)
        store(tile, ROW * (SUB_OFFSETS + group), maximum(negated, 0.0))
    keep_multiples(tile, weights, BLOCK_OFFSET, SUB_OFFSETS, reaches, geometry)
