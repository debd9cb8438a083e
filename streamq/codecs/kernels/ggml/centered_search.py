"""Chooses the scales of types with no offset: value = scale * level."""

from typing import Any

from numba import float32, uint32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import BLOCK_SCALE, LANES, SUB_SCALES
from streamq.codecs.kernels.ggml.grids import keep_half, reciprocal
from streamq.codecs.kernels.ggml.groups import INFINITY, extremes, grid_error, level_sums, weigh
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.ggml.levels import round_within
from streamq.codecs.kernels.simd import absolute, select, splat, store


@inlined
def choose_centered(
    tile: Any, weights: Any, geometry: Any, plan: Any, starts: Any, steps: Any, nearest: Any
) -> None:
    """A start is the level to put a group's peak on. A step is added to a sub-scale's size."""
    size, groups = geometry.group, geometry.block // geometry.group
    zero = largest = splat(0.0, float32, LANES)
    for group in range(groups):
        low, high = extremes(tile, group * size, size)
        peak = select(high > absolute(low), high, low)
        if plan.fits or groups > 1:
            weigh(tile, weights, group * size, size, peak, plan)
        best, best_gain, per_peak = peak / starts[0, 0], zero, reciprocal(peak)
        for n in range(plan.fits):
            inverse = per_peak * starts[n, 0] if n < len(starts) else reciprocal(best)
            sums = level_sums(tile, weights, group * size, inverse, zero, geometry, nearest)
            scale = sums[2] / sums[1]
            gain = scale * sums[2]  # How much less error there is than with a scale of zero.
            better = gain > best_gain
            best, best_gain = select(better, scale, best), select(better, gain, best_gain)
        store(tile, ROW * (SUB_SCALES + group), best)
        largest = select(absolute(best) > absolute(largest), best, largest)

    unit = keep_half(tile, BLOCK_SCALE, largest / plan.reach)
    if groups == 1:
        return
    per_unit = reciprocal(unit)
    for group in range(groups):
        fitted = row(tile, SUB_SCALES + group) * per_unit
        outwards = select(fitted < 0.0, -1.0, zero + 1.0)
        chosen, least = splat(geometry.sub_bias, uint32, LANES), zero + INFINITY
        for n in range(len(steps)):
            wanted = absolute(fitted) + steps[n, 0]
            code, multiple = round_within(
                wanted, outwards, geometry.sub_low, geometry.sub_high, geometry.sub_bias
            )
            error = zero
            if len(steps) > 1:
                error = grid_error(
                    tile, weights, group * size, unit * multiple, zero, geometry, nearest
                )
            better = error < least
            chosen, least = select(better, code, chosen), select(better, error, least)
        store(tile, ROW * (SUB_SCALES + group), chosen)
