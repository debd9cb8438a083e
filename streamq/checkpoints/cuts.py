"""Reads one piece of a weight, however the source holds it: plain, strided or quantized."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.lib.stride_tricks import as_strided

from streamq.checkpoints.packings.packing import PackedTensor
from streamq.containers.dtypes import ITEM_SIZES, Bytes, Floats, Shape, narrow, unravel, widen
from streamq.containers.folder import Span
from streamq.containers.safetensors_file import StoredTensor


class Formula(msgspec.Struct, frozen=True, gc=False):
    """A small tensor as a runtime wants it: in another dtype, or with a step folded in."""

    gain: float = 1.0
    exponential: bool = False
    dtype: str = "F32"

    def of(self, values: Floats) -> Floats:
        exact = values.astype(np.float64)  # So that every CPU rounds to the same float32.
        with np.errstate(over="ignore"):
            return (self.gain * (np.exp(exact) if self.exponential else exact)).astype(np.float32)

    def undone(self, values: Floats) -> Floats:
        plain = values / np.float32(self.gain)
        return np.log(plain) if self.exponential else plain


class Cut(msgspec.Struct, frozen=True, gc=False):
    """`start` and `strides` count elements of `stored`. With no strides, the cut is contiguous."""

    stored: StoredTensor
    start: int
    shape: Shape
    strides: Shape | None = None
    add: float = 0.0
    formula: Formula | None = None  # Applied after `add`.

    @property
    def dtype(self) -> str:
        """Of its values."""
        return self.formula.dtype if self.formula else self.stored.dtype

    @property
    def zero(self) -> float:
        """What a zero in the source becomes."""
        return (
            self.formula.of(np.full(1, self.add, np.float32)).item() if self.formula else self.add
        )

    @property
    def extent(self) -> int:
        """From its first element to its last."""
        if self.strides is None:
            return math.prod(self.shape)
        return 1 + _offset([length - 1 for length in self.shape], self.strides)

    @property
    def _rows(self) -> range:
        width = self.stored.shape[-1]
        return range(self.start // width, -(-(self.start + self.extent) // width))

    def spans(self) -> tuple[Span, ...]:
        stored = self.stored
        if isinstance(stored, PackedTensor):
            return stored.packing.spans(stored, self._rows)
        width = ITEM_SIZES[stored.dtype]
        return (Span(stored.file, stored.offset + self.start * width, self.extent * width),)

    def values(self, data: Sequence[Bytes]) -> Bytes:
        """In `dtype`, from the bytes of `spans`."""
        stored = self.stored
        if isinstance(stored, PackedTensor):
            values = self._pick_from_rows(stored.packing.unpack(stored, self._rows, data), 1)
        else:
            values = self._pick(data[0], 1, ITEM_SIZES[stored.dtype])
        if self.formula:
            shifted = widen(values, stored.dtype) + np.float32(self.add)
            return narrow(self.formula.of(shifted), self.dtype)
        if self.add:
            return narrow(widen(values, stored.dtype) + np.float32(self.add), stored.dtype)
        return values

    def repacked(self, data: Sequence[Bytes], block: int) -> list[Bytes]:
        """The parts of the source's lossless codec, whose blocks are `block` long."""
        assert isinstance(self.stored, PackedTensor)
        parts = self.stored.packing.repack(self.stored, self._rows, data)
        return [self._pick_from_rows(part, block) for part in parts]

    def _pick_from_rows(self, data: Bytes, unit: int) -> Bytes:
        width = self.stored.shape[-1]
        size = data.size // (len(self._rows) * width // unit)
        return self._pick(data[self.start % width // unit * size :], unit, size)

    def _pick(self, data: Bytes, unit: int, size: int) -> Bytes:
        """`data` begins with the cut, and has `size` bytes for each `unit` of elements."""
        if self.strides is None:
            return data[: self.extent // unit * size]
        assert data.size >= self.extent // unit * size
        *outer, length = self.shape
        *outer_steps, step = self.strides
        steps = [stride // unit * size for stride in outer_steps]
        if step == 1:
            view = as_strided(data, (*outer, length // unit * size), (*steps, 1))
        else:
            view = as_strided(
                data[: self.extent * size].view(f"u{size}"), self.shape, (*steps, step * size)
            )
        return np.ascontiguousarray(view).reshape(-1).view(np.uint8)

    def position(self, index: int) -> list[int]:
        """Where the cut's element lies in the stored tensor."""
        offset = (
            index if self.strides is None else _offset(unravel(index, self.shape), self.strides)
        )
        return list(unravel(self.start + offset, self.stored.shape))


def cut_of(
    stored: StoredTensor, start: int, shape: Shape, strides: Shape | None, add: float, run: range
) -> Cut:
    """The elements `run` of a weight. They must be a piece: whole but for one axis."""
    if strides is None:
        return Cut(stored, start + run.start, (len(run),), None, add)
    first, last = unravel(run[0], shape), unravel(run[-1], shape)
    lengths = tuple(end - begin + 1 for begin, end in zip(first, last, strict=True))
    return Cut(stored, start + _offset(first, strides), lengths, strides, add)


def _offset(position: Sequence[int], strides: Shape) -> int:
    return sum(place * stride for place, stride in zip(position, strides, strict=True))
