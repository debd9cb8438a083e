"""Where an output holds a weight of the source, and how to get the source's layout back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.containers.folder import Folder
from streamq.containers.safetensors_file import StoredTensor
from streamq.models.weights import Weight, read_values

Key = tuple[str, int | None, int | None]


class MisfitError(Exception):
    """The output lacks a weight, or has it in another shape."""


def key_of(weight: Weight) -> Key:
    return weight.spec.mlx_name, weight.layer, weight.expert


def with_shape(stored: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    if stored.shape != shape:
        raise MisfitError(f"{stored.name} is {list(stored.shape)}, not {list(shape)}")
    return stored


@dataclass(frozen=True, slots=True)
class Place:
    """One or more of the output's weights, whose rows follow one another."""

    held: tuple[Weight, ...]
    added: float = 0.0  # What the output's values have on top of the source's.
    # From the source's row numbers to those of `held`, where they differ.
    row_order: Callable[[np.ndarray], np.ndarray] | None = None

    def read(self, folder: Folder, rows: range | None) -> Floats:
        if self.row_order is None:
            values = read_values(folder, self.held[0], rows)
        else:
            rows = range(self.held[0].shape[0]) if rows is None else rows
            values = self._gather(folder, self.row_order(np.arange(rows.start, rows.stop)))
        return values - np.float32(self.added) if self.added else values

    def _gather(self, folder: Folder, wanted: np.ndarray) -> Floats:
        height, *rest = self.held[0].shape
        values = np.empty((len(wanted), *rest), np.float32)
        for number, weight in enumerate(self.held):
            chosen = wanted // height == number
            if (own := wanted[chosen] % height).size:
                first = int(own.min())
                window = read_values(folder, weight, range(first, int(own.max()) + 1))
                values[chosen] = window[own - first]
        return values


Finder = Callable[[Weight], Place]
