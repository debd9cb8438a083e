"""Passes that the searches share. A run is (values, weights, first row, number of rows)."""

from typing import Any

from numba import float32

from streamq.codecs.kernels.compiler import inlined
from streamq.codecs.kernels.ggml.geometry import LANES
from streamq.codecs.kernels.ggml.grids import reciprocal
from streamq.codecs.kernels.ggml.lanes import ROW, row
from streamq.codecs.kernels.simd import absolute, multiply_add, select, splat, store
from streamq.codecs.kernels.vector_type import maximum, minimum


@inlined
def extremes(run: Any) -> Any:
    values, _, first, size = run
    low = high = row(values, first)
    for at in range(first, first + size, 2):
        one, other = row(values, at), row(values, at + 1)
        low, high = minimum(minimum(one, other), low), maximum(maximum(one, other), high)
    return low, high


@inlined
def peak_of(run: Any) -> Any:
    """The value of the largest size, with its sign."""
    low, high = extremes(run)
    return select(high > absolute(low), high, low)


@inlined
def weigh(run: Any, peak: Any, plan: Any) -> Any:
    """Set how much each value's error counts. Gives the sums of weights and weighted values."""
    values, weights, first, size = run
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
def level_sums(run: Any, inverse: Any, offset: Any, geometry: Any, nearest: Any) -> Any:
    """What a least-squares fit needs: weighted sums of levels, their squares, and level * value."""
    values, weights, first, size = run
    levels = squares = products = splat(0.0, float32, LANES)
    for at in range(first, first + size):
        value = row(values, at)
        level = nearest(value - offset, inverse, geometry)[1]
        weighted = level * row(weights, at)
        levels = levels + weighted
        squares = multiply_add(weighted, level, squares)
        products = multiply_add(weighted, value, products)
    return levels, squares, products
