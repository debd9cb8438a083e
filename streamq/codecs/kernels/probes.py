"""A matrix times a few vectors. BLAS would sum in an order that depends on the CPU."""

from typing import Any

from numba import float32, int64, uint16

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, has_feature, inlined, specialized
from streamq.codecs.kernels.constants import F32, RUN
from streamq.codecs.kernels.floats import widen
from streamq.codecs.kernels.simd import fold_sum, load, multiply_add, prefetch, splat, store

# Only AVX-512 has the registers for whole runs of four rows. Others take the halves of a run in
# turn. Each sum's order is the same either way.
_LANES = RUN if has_feature("avx512f") else RUN // 2
_TILE_ROWS = 4 if _LANES == RUN else 2
_TILE_VECTORS = 4
_CACHED_ROWS = 16


@inlined
def _four(first: int, count: int, stride: int) -> Any:
    """Where four rows start. Past the end, the last one is done again."""
    last = count - 1
    return (
        first * stride,
        min(first + 1, last) * stride,
        min(first + 2, last) * stride,
        min(first + 3, last) * stride,
    )


@inlined
def _add(sums: Any, inputs: Any, weights: Any) -> Any:
    return (
        multiply_add(inputs[0], weights, sums[0]),
        multiply_add(inputs[1], weights, sums[1]),
        multiply_add(inputs[2], weights, sums[2]),
        multiply_add(inputs[3], weights, sums[3]),
    )


@inlined
def _weights(matrix: Any, index: int, kind: int) -> Any:
    if kind == F32:
        return load(matrix, 4 * index, float32, _LANES)
    return widen(load(matrix, 2 * index, uint16, _LANES), kind)


@inlined
def _sums(operands: Any, first: int, columns: int, ahead: int, pace: int, kind: int) -> Any:
    """For each row and vector of a tile, over the lanes of each run that start at `first`."""
    matrix, starts, vectors, ins = operands
    zero = splat(0.0, float32, _LANES)
    a = b = c = d = (zero, zero, zero, zero)
    for at in range(first, columns, RUN):
        prefetch(matrix, ahead)
        ahead += pace
        inputs = (
            load(vectors, ins[0] + 4 * at, float32, _LANES),
            load(vectors, ins[1] + 4 * at, float32, _LANES),
            load(vectors, ins[2] + 4 * at, float32, _LANES),
            load(vectors, ins[3] + 4 * at, float32, _LANES),
        )
        a = _add(a, inputs, _weights(matrix, starts[0] + at, kind))
        b = _add(b, inputs, _weights(matrix, starts[1] + at, kind))
        if _TILE_ROWS > 2:
            c = _add(c, inputs, _weights(matrix, starts[2] + at, kind))
            d = _add(d, inputs, _weights(matrix, starts[3] + at, kind))
    return a, b, c, d


@inlined
def _joined(low: Any, high: Any) -> Any:
    return low[0] + high[0], low[1] + high[1], low[2] + high[2], low[3] + high[3]


@inlined
def _put(out: Any, starts: Any, row: int, sums: Any) -> None:
    store(out, 4 * (starts[0] + row), fold_sum(sums[0], 1))
    store(out, 4 * (starts[1] + row), fold_sum(sums[1], 1))
    store(out, 4 * (starts[2] + row), fold_sum(sums[2], 1))
    store(out, 4 * (starts[3] + row), fold_sum(sums[3], 1))


@specialized(READ, READ, WRITE, int64, int64, int64)
def multiplier(kind: int) -> Kernel:
    """out[count, rows] = vectors[count, columns] matrix[rows, columns]^T, in whole RUNs."""
    size = 4 if kind == F32 else 2

    def multiply(matrix: Any, vectors: Any, out: Any, rows: int, columns: int, count: int) -> None:
        # The next rows are fetched at an even pace, while these are used again and again.
        pace = _TILE_ROWS * RUN * size // ((count + _TILE_VECTORS - 1) // _TILE_VECTORS) + 1
        for top in range(0, rows, _CACHED_ROWS):
            ahead = (top + _CACHED_ROWS) * columns * size
            for first in range(0, count, _TILE_VECTORS):
                ins, outs = _four(first, count, 4 * columns), _four(first, count, rows)
                for row in range(top, min(top + _CACHED_ROWS, rows), _TILE_ROWS):
                    operands = matrix, _four(row, rows, columns), vectors, ins
                    a, b, c, d = _sums(operands, 0, columns, ahead, pace, kind)
                    if _LANES < RUN:
                        high = _sums(operands, _LANES, columns, ahead, pace, kind)
                        a, b = _joined(a, high[0]), _joined(b, high[1])
                    ahead += pace * (columns // RUN)
                    _put(out, outs, row, a)
                    _put(out, outs, min(row + 1, rows - 1), b)
                    if _TILE_ROWS > 2:
                        _put(out, outs, min(row + 2, rows - 1), c)
                        _put(out, outs, min(row + 3, rows - 1), d)

    return multiply
