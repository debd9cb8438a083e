"""Draws rows from a stack, the same ones on every machine, and measures codecs on them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamq.budget.units import Stack
from streamq.checkpoints.cuts import Cut
from streamq.codecs.codec import Codec, UnencodableError
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import Bytes, Floats, widen
from streamq.containers.folder import Folder
from streamq.engine.makers import Encode
from streamq.planning.rounding import Importance, ImportanceRow, hedged

_RUNS = 16  # Of adjacent rows. Each is one read.
_LEAST_RUN_ROWS, _LEAST_RUN_VALUES = 2, 2048
# Channels that fire hugely on a few tokens would hide the error that all other tokens meet.
_MOST_OVER_MEDIAN = 1000
_MOST_OVER_REST = 4

Errors = dict[Codec, float | None]  # Relative squared errors; None where a codec cannot encode.


class MatrixSample(NamedTuple):
    cuts: list[Cut]
    importance: ImportanceRow | None


def draw(stack: Stack, importance: Importance) -> list[MatrixSample]:
    """One run of rows from each of equal parts of the stack, so from up to that many experts."""
    *leading, height, columns = stack.first.weights[0].shape
    in_weight = math.prod(leading)
    in_tensor = in_weight * len(stack.first.weights)
    length = min(height, max(_LEAST_RUN_ROWS, -(-_LEAST_RUN_VALUES // columns)))
    in_matrix = height // length
    samples: dict[int, MatrixSample] = {}
    for run in _spread(len(stack.tensors) * in_tensor * in_matrix, stack.first.name):
        matrix, place = divmod(run, in_matrix)
        weight = stack.tensors[matrix // in_tensor].weights[matrix % in_tensor // in_weight]
        if matrix not in samples:
            row = importance.row(weight, matrix % in_weight) if importance.covers(weight) else None
            samples[matrix] = MatrixSample([], row)
        if weight.by_head and weight.column_order is None:  # The rows' order changes no error.
            weight = replace(weight, by_head=None, strides=None)
        start = (matrix % in_weight * height + place * length) * columns
        values = range(start, start + length * columns)
        samples[matrix].cuts.append(weight.cuts(values)[0])
    return list(samples.values())


def _spread(count: int, seed: str) -> Iterator[int]:
    parts = min(count, _RUNS)
    for part in range(parts):
        own = range(count * part // parts, count * (part + 1) // parts)
        yield own[int(checksum(ascii((seed, part)).encode()), 16) % len(own)]


@dataclass(frozen=True)
class MeasureStack:
    source: Folder
    stack: Stack
    samples: list[MatrixSample]
    codecs: Sequence[Codec]
    replace_non_finite: bool
    is_measured: bool  # The importance.

    def __call__(self) -> tuple[Stack, Errors]:
        dtype, columns = self.stack.first.dtype, self.stack.first.shape[-1]
        errors, energy = dict.fromkeys(self.codecs, 0.0), 0.0
        rows = [np.concatenate([self._read(cut) for cut in s.cuts]) for s in self.samples]
        for sample, data in zip(self.samples, _without_spikes(rows, dtype, columns), strict=True):
            exact = widen(data, dtype).reshape(-1, columns).astype(np.float64)
            importance = sample.importance() if sample.importance else None
            shares = np.ones(columns) if importance is None else _shares(importance)
            energy += float(np.square(exact).sum())
            wary = hedged(importance) if self.is_measured and importance is not None else importance
            for codec in self.codecs:
                own = wary if codec.overfits_imatrix else importance
                try:
                    decoded = _round_trip(codec, data, dtype, exact.shape, own)
                    errors[codec] += float((np.square(decoded - exact) * shares).sum())
                except UnencodableError:
                    errors[codec] = math.inf
        return self.stack, {
            codec: float(f"{error / (energy or 1):.5g}") if math.isfinite(error) else None
            for codec, error in errors.items()
        }

    def _read(self, cut: Cut) -> Bytes:
        encode = Encode(
            self.codecs[0].name, cut.stored.dtype, cut, replace_non_finite=self.replace_non_finite
        )
        return encode.checked_values(self.source, list(map(self.source.read, cut.spans()))).copy()


def _without_spikes(samples: list[Bytes], dtype: str, columns: int) -> list[Bytes]:
    """A value that outweighs all the rest would make any codec's relative error look small."""
    squares = [np.square(widen(s, dtype).reshape(-1, columns), dtype=np.float64) for s in samples]
    rest = sum(float(np.partition(each, -1)[:, :-1].sum()) for each in squares)
    usual = [each.max(axis=1) <= _MOST_OVER_REST * rest for each in squares]
    if not rest or not any(map(np.any, usual)):
        return samples
    return [s.reshape(own.size, -1)[own].ravel() for s, own in zip(samples, usual, strict=True)]


def _shares(importance: Floats) -> np.ndarray:
    """What each column's error counts for, with a mean of 1."""
    live = np.sort(importance[importance > 0]).astype(np.float64)
    if not live.size:
        return np.ones(importance.size)
    capped = np.minimum(importance.astype(np.float64), _MOST_OVER_MEDIAN * live[live.size // 2])
    return np.asarray(capped / capped.mean())


def _round_trip(
    codec: Codec, data: Bytes, dtype: str, shape: tuple[int, ...], importance: Floats | None
) -> Floats:
    codec = codec.for_matrix(shape[-1], None)
    parts = codec.empty_parts(dtype, shape)
    if importance is not None and codec.takes_importance:
        codec.encode_weighted(data, dtype, parts, importance)
    else:
        codec.encode(data, dtype, parts)
    return codec.decode(parts, dtype).reshape(shape)
