"""Small tensors that a runtime wants cut short, multiplied or joined. None is quantized."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from streamq.checkpoints.packings.packing import PackedTensor, Packing
from streamq.containers.dtypes import Bytes, Floats, Shape, narrow, widen
from streamq.containers.safetensors_file import StoredTensor


class Derived(Packing, frozen=True):
    """Each of its rows comes from that row of every part."""

    quantizes: ClassVar[bool] = False

    def of(self, shape: Shape, *parts: StoredTensor) -> PackedTensor:
        first = parts[0]
        return PackedTensor(first.name, "F32", shape, first.file, first.offset, self, parts)

    def combine(self, parts: Sequence[Floats], width: int) -> Floats:
        raise NotImplementedError

    def unpack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Bytes:
        pairs = zip(data, tensor.parts, strict=True)
        parts = [widen(own, part.dtype).reshape(len(rows), -1) for own, part in pairs]
        with np.errstate(all="ignore"):  # What is not finite is refused later, by name.
            return narrow(self.combine(parts, tensor.shape[-1]).ravel(), tensor.dtype)


class Unpadded(Derived, frozen=True):
    def combine(self, parts: Sequence[Floats], width: int) -> Floats:
        return parts[0][:, :width]


class Product(Derived, frozen=True):
    def combine(self, parts: Sequence[Floats], width: int) -> Floats:
        return functools.reduce(np.multiply, parts)


class SideBySide(Derived, frozen=True):
    def combine(self, parts: Sequence[Floats], width: int) -> Floats:
        return np.concatenate(parts, axis=-1)
