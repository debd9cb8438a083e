"""Pieces, and the ways to make one: by encoding or measuring the source, or from a store."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np

from streamq.checkpoints.cuts import Cut
from streamq.checkpoints.packings.packing import PackedTensor, stored_parts
from streamq.codecs import CODECS
from streamq.codecs.codec import (
    Codec,
    ErrorSums,
    UnencodableError,
    VanishingError,
    refuse_non_finite,
    without_non_finite,
)
from streamq.codecs.copy import COPY
from streamq.codecs.non_finite_codes import refuse_non_finite_codes, without_non_finite_codes
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import ITEM_SIZES, QUANTIZABLE, Bytes, widen
from streamq.containers.folder import Folder, Span
from streamq.errors import InputError
from streamq.planning.rounding import ImportanceRow, hedged

_Result = TypeVar("_Result")
# Sound models have infinity in these: a mask's fill in F16, and clipping that is turned off.
_BOUNDS = (".masked_bias", ".input_min", ".input_max", ".output_min", ".output_max")


class Slot(Span, frozen=True, array_like=True, gc=False):
    """Where one part of a piece is kept. A last zarr chunk is filled up with zeros."""

    padding: int = 0


class Tally(NamedTuple):
    """What making a piece adds to its receipt."""

    sums: ErrorSums = ErrorSums()
    replaced: int = 0  # Values that were NaN or infinite.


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
    replace_non_finite: bool = False
    is_measured: bool = False  # The importance.
    has_first_search: bool = False

    @property
    def bound_codec(self) -> Codec:
        return CODECS[self.codec].for_matrix(self.columns, self.global_scale)

    @property
    def name(self) -> str:
        return self.cut.stored.name

    def own(self, data: Sequence[Bytes]) -> Sequence[Bytes]:
        """The twin's bytes follow these."""
        return data[: len(stored_parts(self.cut.stored))]

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> Tally:
        codec, own = self.bound_codec, self.own(data)
        if self.repack:
            tally = Tally(replaced=self._repack(source, codec, own, parts))
        elif codec == COPY and _is_infinite_bound(self.cut, own):
            parts[0][:], tally = self.cut.values(own), Tally()
        else:
            tally = Tally(*self.on_values(source, own, lambda v: self._encode(codec, v, parts)))
        self.refuse_other_twin(source, data)
        return tally

    def refuse_other_twin(self, source: Folder, data: Sequence[Bytes]) -> None:
        if self.twin and not self.equals_twin(data):
            raise InputError(
                f"{source.locate(self.twin.stored.file)}: {self.twin.stored.name} differs from "
                f"{self.name}, but the config ties them. Set tie_word_embeddings to false in "
                "config.json to keep both, and add --restart."
            )

    def on_values(
        self, source: Folder, own: Sequence[Bytes], use: Callable[[Bytes], _Result]
    ) -> tuple[_Result, int]:
        """The result, and how many values were replaced. None is looked for until `use` raises."""
        values = self.cut.values(own)
        try:
            try:
                return use(values), 0
            except UnencodableError as fault:
                if not self.replace_non_finite or math.isfinite(fault.value):
                    raise
            values, count = _zeroed(self.cut, values)
            return use(values), count
        except UnencodableError as fault:
            raise self._explain(source, fault) from None

    def checked_values(self, source: Folder, own: Sequence[Bytes]) -> Bytes:
        """All finite."""

        def check(values: Bytes) -> Bytes:
            refuse_non_finite(values, self.cut.dtype)
            return values

        return self.on_values(source, own, check)[0]

    def values(self, cut: Cut, data: Sequence[Bytes]) -> Bytes:
        """As this job reads them, but with no refusal."""
        replaces = self.replace_non_finite and not _is_infinite_bound(cut, data)
        return _zeroed(cut, cut.values(data))[0] if replaces else cut.values(data)

    def _explain(self, source: Folder, fault: UnencodableError) -> InputError:
        return _explain(fault, source, self.cut, CODECS[self.codec], self.replace_non_finite)

    def _repack(
        self, source: Folder, codec: Codec, data: Sequence[Bytes], parts: Sequence[Bytes]
    ) -> int:
        stored = self.cut.stored
        assert isinstance(stored, PackedTensor)
        own_codec = stored.packing.lossless_codec(stored)
        assert own_codec
        own, count = self.cut.repacked(data, own_codec.block), 0
        try:
            if self.replace_non_finite:
                own, count = without_non_finite_codes(own_codec, own, self.dtype)
            else:
                refuse_non_finite_codes(own_codec, own, self.dtype)
            codec.repack(own_codec, own, self.dtype, parts)
        except UnencodableError as fault:
            raise self._explain(source, fault) from None
        return count

    def _encode(self, codec: Codec, values: Bytes, parts: Sequence[Bytes]) -> ErrorSums:
        if not self.importance:
            return codec.encode(values, self.dtype, parts)
        codec = codec.with_first_search() if self.has_first_search else codec
        count = values.size // ITEM_SIZES[self.dtype] // len(self.importance)
        matrices = [each.reshape(len(self.importance), -1) for each in (values, *parts)]
        sums = []
        for number, row in enumerate(self.importance):
            data, *out = (each[number] for each in matrices)
            whole = hedged(row()) if self.is_measured and codec.overfits_imatrix else row()
            importance = whole[self.first_column : self.first_column + count]
            try:
                sums.append(codec.encode_weighted(data, self.dtype, out, importance))
            except UnencodableError as fault:
                fault.index += number * count
                raise
        return ErrorSums(*map(sum, zip(*sums, strict=True)))

    def equals_twin(self, data: Sequence[Bytes]) -> bool:
        twin, own = self.twin, self.own(data)
        assert twin
        ours, theirs = self.values(self.cut, own), self.values(twin, data[len(own) :])
        dtypes = self.cut.stored.dtype, twin.stored.dtype
        if dtypes[0] == dtypes[1]:
            return checksum(ours) == checksum(theirs)
        return np.array_equal(widen(ours, dtypes[0]), widen(theirs, dtypes[1]))


def _is_infinite_bound(cut: Cut, data: Sequence[Bytes]) -> bool:
    stored = cut.stored
    is_bound = stored.name.endswith(_BOUNDS) and stored.dtype in QUANTIZABLE and cut.extent == 1
    return is_bound and bool(np.isinf(widen(data[0], stored.dtype)).all())


def _zeroed(cut: Cut, values: Bytes) -> tuple[Bytes, int]:
    """Zero is what the source is taken to hold, so a shifted norm still gets its shift."""
    return without_non_finite(values, cut.dtype, cut.zero)


class Transfer(msgspec.Struct, frozen=True, gc=False):
    name: str
    checksums: tuple[str, ...]

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> Tally:
        for part, stored in zip(parts, data, strict=True):
            part[:] = stored
        if tuple(map(checksum, parts)) != self.checksums:
            raise damaged(source, self.name)
        return Tally()


class Maker(Protocol):
    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> Tally: ...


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


def _explain(
    fault: UnencodableError, source: Folder, cut: Cut, codec: Codec, replacing: bool
) -> InputError:
    """Where a value lies that cannot be stored, why, and what to do."""
    found = (
        f"{source.locate(cut.stored.file)}: {cut.stored.name} holds {fault.value:g} at "
        f"{cut.position(fault.index)}"
    )
    if math.isfinite(fault.value):
        return InputError(
            f"{found}, {_out_of_range(fault, codec)}. Give this tensor another codec with --rule, "
            "and add --restart."
        )
    if scales := stored_parts(cut.stored)[1:]:  # They may lie in another file, and be at fault.
        found += ", as decoded with " + " and ".join(f"{s.name} of {s.file}" for s in scales)
    other_way = (
        "--replace-non-finite has no way to store zero there."
        if replacing
        else "Or make such values zero: start again (--restart) with --replace-non-finite."
    )
    return InputError(
        f"{found}. The checkpoint is damaged, or its training diverged. Replace the file with a "
        f"good copy, then run the same command again. {other_way}"
    )


def _out_of_range(fault: UnencodableError, codec: Codec) -> str:
    if not isinstance(fault, VanishingError):
        return f"too large for {'the scales of ' * codec.quantizes}{codec.name}"
    beside = " beside a huge value in this tensor or in one that the runtime joins with it"
    return (
        f"too small for the scales of {codec.name}{beside * codec.has_global_scale}, which would "
        "turn its group and others to zeros"
    )
