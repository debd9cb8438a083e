"""A weight's numbers, for those who compute with them instead of encoding them."""

import math
from typing import Protocol

from streamq.checkpoints.cuts import cut_of
from streamq.containers.dtypes import Bytes, Floats, widen
from streamq.containers.folder import Folder
from streamq.models.weights import Weight


class WeightValues(Protocol):
    def __call__(self, weight: Weight, rows: range | None = None) -> Floats:
        """In the weight's shape, or those `rows` of its first axis. It may be read-only."""


def read_stored(folder: Folder, weight: Weight, rows: range | None = None) -> Bytes:
    """The flat values in the stored tensor's dtype, as the source means them: without `add`."""
    assert not weight.by_head
    width = math.prod(weight.shape[1:])
    run = range(math.prod(weight.shape))
    if rows is not None:
        run = range(rows.start * width, rows.stop * width)
    cut = cut_of(weight.stored, weight.start, weight.shape, weight.strides, 0.0, run)
    return cut.values([folder.read(span) for span in cut.spans()])


def read_values(folder: Folder, weight: Weight, rows: range | None = None) -> Floats:
    """With `folder` bound, this is the source's `WeightValues`."""
    values = widen(read_stored(folder, weight, rows), weight.stored.dtype)
    return values.reshape(weight.shape if rows is None else (len(rows), *weight.shape[1:]))
