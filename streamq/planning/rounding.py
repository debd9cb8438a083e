"""What a method adds to a plan: its importance, its part of the fingerprint, and its memory."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from streamq.containers.dtypes import Floats
from streamq.models.weights import Weight
from streamq.planning.settings import Settings

WeightKey = tuple[object, ...]
# Reads the importance of each column of one matrix. It can be sent to a cluster's worker.
ImportanceRow = Callable[[], Floats]


def key_of(weight: Weight) -> WeightKey:
    """The same for the same matrix, however a target or a family reads the checkpoint."""
    return weight.stored.name, weight.start, weight.shape, weight.strides


class ImportanceTables(Protocol):
    """An imatrix or an estimate: named entries, each with a row for each of its matrices."""

    def row(self, entry: str, matrix: int) -> ImportanceRow: ...


@dataclass(frozen=True)
class Importance:
    """The mean squared input of each column, by source weight. The values stay on disk."""

    tables: ImportanceTables | None = None
    entries: Mapping[WeightKey, tuple[str, int]] = field(default_factory=dict)  # And first rows.
    as_in_gguf: frozenset[str] = frozenset()  # Entries whose columns are in llama.cpp's order.
    is_measured: bool = False  # On one text. The estimate is already shrunk towards the typical.

    def covers(self, weight: Weight) -> bool:
        """It covers all the weights of an output tensor, or none."""
        return key_of(weight) in self.entries

    def row(self, weight: Weight, matrix: int) -> ImportanceRow:
        assert self.tables
        entry, first = self.entries[key_of(weight)]
        row = self.tables.row(entry, first + matrix)
        if entry in self.as_in_gguf or (order := weight.column_order) is None:
            return row
        return functools.partial(_reordered, row, order)


def hedged(importance: Floats) -> Floats:
    """Each column gets the median's importance on top of its own, as other texts may use it."""
    live = np.sort(importance[importance > 0])
    return importance / 2 + live[live.size // 2] / 2 if live.size else importance


def _reordered(row: ImportanceRow, order: NDArray[np.intp]) -> Floats:
    return row()[order]


@dataclass(frozen=True, eq=False)
class Rounding:
    settings: Settings  # They name the method.
    importance: Importance = field(default_factory=Importance)
    versions: Mapping[str, int] = field(default_factory=dict)  # Of all that chooses its bytes.
    kernels: int = 0  # How many it compiles beyond the codecs' plain ones.
    driver_bytes: int = 0  # The memory that its stages take on the driver.
    tuned: frozenset[str] = frozenset()  # The tensors whose codes a stage chooses.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
