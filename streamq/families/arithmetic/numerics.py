"""Numerics that give the same bits on every CPU.

They use only IEEE's exact operations: the last bit of numpy's exp, log and sin varies.
"""

import functools
import math
from decimal import Context, Decimal

import numpy as np

from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import KINDS, RUN
from streamq.containers.dtypes import Bytes, Floats, widen

_LN2 = 0.6931471805599453
_EXP_RANGE = 30.0  # Beyond it, products would soon be subnormal, which is slow.
_SQUARES_AT_ONCE = 2**17
_EXACT = Context(prec=20)


def times_stored(vectors: Floats, matrix: Bytes, dtype: str, rows: int) -> Floats:
    count, columns = vectors.shape
    if dtype not in KINDS:
        matrix, dtype = _bytes(widen(matrix, dtype)), "F32"
    if ragged := -columns % RUN:
        table = matrix.reshape(rows, -1)
        matrix = np.pad(table, ((0, 0), (0, table.shape[1] // columns * ragged))).reshape(-1)
        vectors = np.pad(vectors, ((0, 0), (0, ragged)))
    out = np.empty((count, rows), np.float32)
    catalog.multiplier(KINDS[dtype])(
        matrix, _bytes(vectors), _bytes(out), rows, columns + ragged, count
    )
    return out


def times(vectors: Floats, matrix: Floats) -> Floats:
    """vectors @ matrix.T"""
    return times_stored(vectors, _bytes(matrix), "F32", len(matrix))


def _bytes(values: Floats) -> Bytes:
    return np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8)


def finite(values: Floats) -> Floats:
    """Zeros in place of NaN and infinity. Encoding reports the weight that caused them."""
    usable = np.isfinite(values)
    return values if usable.all() else np.where(usable, values, np.float32(0))


def exp(values: Floats) -> Floats:
    rest = np.clip(values, -_EXP_RANGE, _EXP_RANGE)
    twos = np.rint(rest * (1 / _LN2))
    rest -= twos * _LN2
    result = rest * (1 / 120)
    for factorial in (24, 6, 2, 1):
        result += 1 / factorial
        result *= rest
    result += 1
    result *= ((twos.astype(np.int32) + 127) << 23).view(np.float32)
    return result


def sigmoid(values: Floats) -> Floats:
    return np.float32(1) / (1 + exp(-values))


def silu(values: Floats) -> Floats:
    return values / (1 + exp(-values))


def gelu(values: Floats) -> Floats:
    steepness = np.square(values) * np.float32(0.0713548) + np.float32(1.5957691)
    return values * sigmoid(values * steepness)


def softplus(values: Floats) -> Floats:
    small = exp(-np.abs(values))
    ratio = small / (2 + small)  # log(1 + small) is 2 artanh(ratio).
    series = np.zeros_like(ratio)
    for odd in (11, 9, 7, 5, 3, 1):
        series = series * ratio * ratio + 1 / odd
    result: Floats = np.maximum(values, 0) + 2 * ratio * series
    return result


def sqrt_softplus(values: Floats) -> Floats:
    return np.sqrt(softplus(values))


def softmax(scores: Floats) -> Floats:
    return shares(exp(scores - scores.max(axis=-1, keepdims=True)))


def shares(values: Floats) -> Floats:
    result: Floats = values / (values.sum(axis=-1, keepdims=True) + 1e-20)
    return result


def normalized(values: Floats, epsilon: float) -> Floats:
    result: Floats = values / np.sqrt(np.square(values).mean(axis=-1, keepdims=True) + epsilon)
    return result


def mean_squares(values: Floats) -> Floats:
    """Over the probes, which are the first axis."""
    step, total = max(1, _SQUARES_AT_ONCE // values[0].size), np.zeros(values.shape[1:], np.float32)
    for first in range(0, len(values), step):
        total += np.square(values[first : first + step]).sum(axis=0)
    total /= len(values)
    return total


def logarithm(value: float) -> float:
    return float(_EXACT.ln(Decimal(value)))


def powers(base: float, steps: int) -> list[float]:
    """From 1 towards `base`, in equal ratios."""
    ratio, values = float(_EXACT.exp(Decimal(logarithm(base) / steps))), [1.0]
    while len(values) < steps:
        values.append(values[-1] * ratio)
    return values


@functools.lru_cache(maxsize=8)
def rotations(positions: range, theta: float, pairs: int, turning: int) -> tuple[Floats, Floats]:
    """A rope's cosines and sines, [positions, 1, pairs]. Only the first `turning` pairs turn."""
    speeds = np.array(powers(1 / theta, pairs)) * (np.arange(pairs) < turning)
    angles = np.array(positions)[:, None, None] * speeds
    angles -= np.rint(angles / math.tau) * math.tau
    series, term = [np.zeros_like(angles), np.zeros_like(angles)], np.ones_like(angles)
    for order in range(24):
        series[order % 2] += term if order % 4 < 2 else -term
        term = term * angles / (order + 1)
    return series[0].astype(np.float32), series[1].astype(np.float32)
