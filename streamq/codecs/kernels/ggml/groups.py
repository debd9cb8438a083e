"""Passes over one group of a tile that the searches share."""

from typing import Any

from numba import float32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.ggml.grids import reciprocal
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.simd import multiply_add, splat, store
from streamq.codecs.kernels.vector_type import maximum, minimum

INFINITY = float("inf")


@inlined
def extremes(values: Any, first: int, size: int) -> Any:
    low = high = row(values, first)
    for at in range(first, first + size, 2):
        one, other = row(values, at), row(values, at + 1)
        low, high = minimum(minimum(one, other), low), maximum(maximum(one, other), high)
    return low, high


@inlined
def weigh(values: Any, weights: Any, first: int, size: int, peak: Any, plan: Any) -> Any:
    """Set how much each value's error counts. Gives the sums of weights and weighted values."""
    inverse = reciprocal(peak)
    total = moment = splat(0.0, float32, LANES)
    for at in range(first, first + size):
        value = row(values, at)
        share = value * inverse
        weight = multiply_add(share * share, plan.emphasis, 1.0)
        if plan.weighted:
            weight = weight * row(weights, at)
        store(weights, ROW * at, weight)
        total, moment = total + weight, multiply_add(weight, value, moment)
    return total, moment


@inlined
def level_sums(
    values: Any, weights: Any, first: int, inverse: Any, offset: Any, geometry: Any, nearest: Any
) -> Any:
    """What a least-squares fit needs: weighted sums of levels, their squares, and level * value."""
    levels = squares = products = splat(0.0, float32, LANES)
    for at in range(first, first + geometry.group):
        value = row(values, at)
        level = nearest(value - offset, inverse, geometry)[1]
        weighted = level * row(weights, at)
        levels = levels + weighted
        squares = multiply_add(weighted, level, squares)
        products = multiply_add(weighted, value, products)
    return levels, squares, products


@inlined
def grid_error(
    values: Any, weights: Any, first: int, scale: Any, offset: Any, geometry: Any, nearest: Any
) -> Any:
    inverse, negated = reciprocal(scale), scale * -1.0
    error = splat(0.0, float32, LANES)
    for at in range(first, first + geometry.group):
        value = row(values, at) - offset
        miss = multiply_add(nearest(value, inverse, geometry)[1], negated, value)
        error = multiply_add(miss * row(weights, at), miss, error)
    return error
