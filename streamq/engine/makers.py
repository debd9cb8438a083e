"""Pieces, and the ways to make one: by encoding or measuring the source, or from a store."""

import math
from collections.abc import Sequence
from typing import Protocol

import msgspec
import numpy as np

from streamq.codecs import CODECS
from streamq.codecs.codec import (
    Codec,
    ErrorSums,
    UnencodableError,
    VanishingError,
    largest_magnitude,
)
from streamq.codecs.unpacking import refuse_non_finite_codes
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import ITEM_SIZES, Bytes, Floats, widen
from streamq.containers.folder import Folder, Span
from streamq.errors import InputError
from streamq.models.cuts import Cut
from streamq.models.packings.packing import PackedTensor, stored_parts


class Slot(Span, frozen=True, array_like=True, gc=False):
    """Where one part of a piece is kept. A last zarr chunk is filled up with zeros."""

    padding: int = 0


class ImportanceRow(Protocol):
    def read(self) -> Floats: ...


class Encode(msgspec.Struct, frozen=True, gc=False):
    codec: str
    dtype: str
    cut: Cut
    twin: Cut | None = None
    repack: bool = False
    importance: tuple[ImportanceRow, ...] = ()  # For each matrix that the piece holds or is in.
    first_column: int = 0
    columns: int = 1
    global_scale: float | None = None

    @property
    def bound_codec(self) -> Codec:
        return CODECS[self.codec].for_matrix(self.columns, self.global_scale)

    @property
    def name(self) -> str:
        return self.cut.stored.name

    def own(self, data: Sequence[Bytes]) -> Sequence[Bytes]:
        """The twin's bytes follow these."""
        return data[: len(stored_parts(self.cut.stored))]

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> ErrorSums:
        codec, own = self.bound_codec, self.own(data)
        try:
            if self.repack:
                sums = self._repack(codec, own, parts)
            elif self.importance:
                sums = self._encode_weighted(codec, self.cut.values(own), parts)
            else:
                sums = codec.encode(self.cut.values(own), self.dtype, parts)
        except UnencodableError as fault:
            raise self.explain(source, fault) from None
        if self.twin and not self._equals_twin(self.twin, own, data[len(own) :]):
            raise InputError(
                f"{source.locate(self.twin.stored.file)}: {self.twin.stored.name} differs from "
                f"{self.name}, but the config ties them. Set tie_word_embeddings to false in "
                "config.json to keep both, and add --restart."
            )
        return sums

    def _repack(self, codec: Codec, data: Sequence[Bytes], parts: Sequence[Bytes]) -> ErrorSums:
        stored = self.cut.stored
        assert isinstance(stored, PackedTensor)
        own_codec = stored.packing.lossless_codec(stored)
        assert own_codec
        own_parts = self.cut.repacked(data, own_codec.block)
        codec.repack(own_codec, own_parts, parts)
        refuse_non_finite_codes(own_codec, own_parts, self.dtype)
        return ErrorSums()

    def _encode_weighted(self, codec: Codec, values: Bytes, parts: Sequence[Bytes]) -> ErrorSums:
        count = values.size // ITEM_SIZES[self.dtype] // len(self.importance)
        matrices = [each.reshape(len(self.importance), -1) for each in (values, *parts)]
        sums = []
        for number, row in enumerate(self.importance):
            data, *out = (each[number] for each in matrices)
            importance = row.read()[self.first_column : self.first_column + count]
            try:
                sums.append(codec.encode_weighted(data, self.dtype, out, importance))
            except UnencodableError as fault:
                fault.index += number * count
                raise
        return ErrorSums(*map(sum, zip(*sums, strict=True)))

    def _equals_twin(self, twin: Cut, own: Sequence[Bytes], other: Sequence[Bytes]) -> bool:
        ours, theirs = self.cut.values(own), twin.values(other)
        dtypes = self.cut.stored.dtype, twin.stored.dtype
        if dtypes[0] == dtypes[1]:
            return checksum(ours) == checksum(theirs)
        return np.array_equal(widen(ours, dtypes[0]), widen(theirs, dtypes[1]))

    def explain(self, source: Folder, fault: UnencodableError) -> InputError:
        found = (
            f"{source.locate(self.cut.stored.file)}: {self.name} holds {fault.value:g} at "
            f"{self.cut.position(fault.index)}"
        )
        if math.isfinite(fault.value):
            cause = f"too large for the scales of {self.codec}"
            if isinstance(fault, VanishingError):
                cause = (
                    f"too small for the scales of {self.codec}, which would turn its group and "
                    "others to zeros"
                )
            return InputError(
                f"{found}, {cause}. Give this tensor another codec with --rule, and add --restart."
            )
        return InputError(
            f"{found}. The checkpoint is damaged, or its training diverged. Replace the file "
            "with a good copy, then run the same command again."
        )


class FindPeak(msgspec.Struct, frozen=True, gc=False):
    """Makes no bytes. Its sum of squared values is that of the piece's largest value alone."""

    encode: Encode

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> ErrorSums:
        values = self.encode.cut.values(self.encode.own(data))
        try:
            return ErrorSums(0.0, largest_magnitude(values, self.encode.dtype) ** 2)
        except UnencodableError as fault:
            raise self.encode.explain(source, fault) from None


class Transfer(msgspec.Struct, frozen=True, gc=False):
    name: str
    checksums: tuple[str, ...]

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> ErrorSums:
        for part, stored in zip(parts, data, strict=True):
            part[:] = stored
        if tuple(map(checksum, parts)) != self.checksums:
            raise damaged(source, self.name)
        return ErrorSums()


class Maker(Protocol):
    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> ErrorSums: ...


class Piece(msgspec.Struct, frozen=True, gc=False):
    """All that a worker needs to make one piece. It holds no arrays."""

    number: int
    reads: tuple[Span, ...]
    maker: Maker
    writes: tuple[Slot, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.reads)


def damaged(output: Folder, name: str) -> InputError:
    return InputError(
        f"{output.locate()}: {name} is damaged. "
        "`streamq verify OUT --source SRC --repair` mends it."
    )
