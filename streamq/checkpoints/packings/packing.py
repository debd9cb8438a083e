"""A quantized source tensor. To the rest of streamq it is a BF16 tensor of its logical shape."""

import math
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from streamq.codecs.codec import Codec
from streamq.containers.dtypes import Bytes
from streamq.containers.folder import Span
from streamq.containers.safetensors_file import StoredTensor


class Packing(msgspec.Struct, frozen=True):
    """`rows` count through all leading dimensions, and `data` holds the bytes of their spans."""

    quantizes: ClassVar[bool] = True

    def spans(self, tensor: "PackedTensor", rows: range) -> tuple[Span, ...]:
        """One for each of the tensor's parts."""
        return tuple(row_span(part, math.prod(tensor.shape[:-1]), rows) for part in tensor.parts)

    def unpack(self, tensor: "PackedTensor", rows: range, data: Sequence[Bytes]) -> Bytes:
        """The rows in the tensor's dtype: BF16, or F32."""
        raise NotImplementedError

    def lossless_codec(self, tensor: "PackedTensor") -> Codec | None:
        return None

    def repacked_dtype(self, tensor: "PackedTensor") -> str:
        return tensor.dtype

    def repack(self, tensor: "PackedTensor", rows: range, data: Sequence[Bytes]) -> Sequence[Bytes]:
        """The rows as the parts of the lossless codec."""
        raise NotImplementedError


class PackedTensor(StoredTensor, frozen=True, gc=False):
    packing: Packing
    parts: tuple[StoredTensor, ...]  # The codes, then what scales them.

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


def packed(
    name: str, shape: tuple[int, ...], packing: Packing, *parts: StoredTensor
) -> PackedTensor:
    return PackedTensor(name, "BF16", shape, parts[0].file, parts[0].offset, packing, parts)


def row_span(part: StoredTensor, total_rows: int, rows: range) -> Span:
    row_bytes = part.size // total_rows
    return Span(part.file, part.offset + rows.start * row_bytes, len(rows) * row_bytes)


def stored_parts(tensor: StoredTensor) -> tuple[StoredTensor, ...]:
    return tensor.parts if isinstance(tensor, PackedTensor) else (tensor,)
