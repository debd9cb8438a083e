"""Pieces, and the two ways to make one: by encoding the source, or by copying from a store."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from streamq.codecs import CODECS
from streamq.codecs.codec import ErrorSums, UnencodableError
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import Bytes, widen
from streamq.containers.folder import Folder, Span
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError
from streamq.planning.pieces import unravel


class Slot(Span, frozen=True, array_like=True, gc=False):
    """Where one part of a piece is kept. A last zarr chunk is filled up with zeros."""

    padding: int = 0


class Encode(msgspec.Struct, frozen=True, gc=False):
    codec: str
    stored: StoredTensor
    start: int  # The piece's first element within `stored`.
    twin: StoredTensor | None = None

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> ErrorSums:
        try:
            sums = CODECS[self.codec].encode(data[0], self.stored.dtype, parts)
        except UnencodableError as fault:
            raise self._explain(source, fault) from None
        if self.twin and not self._equals_twin(self.twin, *data):
            raise InputError(
                f"{source.locate(self.twin.file)}: {self.twin.name} differs from "
                f"{self.stored.name}, but the config ties them. Set tie_word_embeddings to false "
                "in config.json to keep both, and add --restart."
            )
        return sums

    def _equals_twin(self, twin: StoredTensor, own: Bytes, other: Bytes) -> bool:
        if twin.dtype == self.stored.dtype:
            return checksum(own) == checksum(other)
        return np.array_equal(widen(own, self.stored.dtype), widen(other, twin.dtype))

    def _explain(self, source: Folder, fault: UnencodableError) -> InputError:
        position = list(unravel(self.start + fault.index, self.stored.shape))
        found = f"{source.locate(self.stored.file)}: {self.stored.name} holds {fault.value:g}"
        too_large = f", too large for the scales of {self.codec}" * math.isfinite(fault.value)
        return InputError(
            f"{found} at {position}{too_large}. The checkpoint is damaged, or its training "
            "diverged. Replace the file with a good copy, then run the same command again."
        )


class Transfer(msgspec.Struct, frozen=True, gc=False):
    name: str
    checksums: tuple[str, ...]

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> ErrorSums:
        for part, stored in zip(parts, data, strict=True):
            part[:] = stored
        if tuple(map(checksum, parts)) != self.checksums:
            raise damaged(source, self.name)
        return ErrorSums()


class Piece(msgspec.Struct, frozen=True, gc=False):
    """All that a worker needs to make one piece. It holds no arrays."""

    number: int
    reads: tuple[Span, ...]
    maker: Encode | Transfer
    writes: tuple[Slot, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.reads)


def damaged(output: Folder, name: str) -> InputError:
    return InputError(
        f"{output.locate()}: {name} is damaged. "
        "`streamq verify OUT --source SRC --repair` mends it."
    )
