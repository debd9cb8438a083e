"""Chooses the scales of types with no offset: value = scale * level."""

from typing import Any

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import BLOCK_SCALE, SUB_SCALES
from streamq.codecs.kernels.ggml.grids import keep_half
from streamq.codecs.kernels.ggml.groups import peak_of, weigh
from streamq.codecs.kernels.ggml.lanes import ROW
from streamq.codecs.kernels.ggml.scale_fit import fit_scale, keep_multiples
from streamq.codecs.kernels.simd import store


@inlined
def choose_centered(
    tile: Any, weights: Any, geometry: Any, plan: Any, trials: Any, nearest: Any
) -> None:
    starts, reaches = trials
    size, groups = geometry.group, geometry.block // geometry.group
    for group in range(groups):
        run = tile, weights, group * size, size
        peak = peak_of(run)
        if plan.fits:
            weigh(run, peak, plan)
        scale, stiffness = fit_scale(run, peak, starts, plan.fits, geometry, nearest)
        if geometry.sub_high:
            store(tile, ROW * (SUB_SCALES + group), scale)
            store(weights, ROW * (SUB_SCALES + group), stiffness)
        else:
            keep_half(tile, BLOCK_SCALE + group, scale)
    if geometry.sub_high:
        keep_multiples(tile, weights, BLOCK_SCALE, SUB_SCALES, reaches, geometry)
