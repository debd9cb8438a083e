"""The side inputs that tuning leaves in a job's work folder, and the pieces that refer to them.

Each matrix has a file, named by its content. Each layer has a record, written after its files,
that names the record before it: a layer is tuned on the outputs of those below, so it counts only
while they are the same.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
import numpy as np

from streamq.codecs.codec import measure_error
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import Bytes
from streamq.containers.folder import Folder, MissingBytesError, Span
from streamq.containers.limits import JSON_ERRORS
from streamq.engine.makers import Encode, Piece, Tally
from streamq.engine.state.job_record import WORK
from streamq.engine.state.receipt import Receipts
from streamq.errors import StreamqError
from streamq.planning.layout import Layout
from streamq.planning.tuning import TunedMatrix

VERSION = 1


class TunedPiece(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Its parts lie one after another."""

    file: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    offset: Annotated[int, msgspec.Meta(ge=0)]
    checksums: tuple[str, ...]


class _LayerRecord(msgspec.Struct, frozen=True):
    version: int
    below: str  # The checksum of the record before this one.
    pieces: dict[int, TunedPiece]


class CopyTuned(msgspec.Struct, frozen=True, gc=False):
    """Makes a piece from its tuned parts. The source is read only to measure the error."""

    encode: Encode
    output: Folder
    folder: str
    piece: TunedPiece

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> Tally:
        stored = _read(self.output, self.folder, self.piece, [part.size for part in parts])
        for part, own in zip(parts, stored, strict=True):
            part[:] = own
        encode = self.encode
        decoded = encode.bound_codec.decode(parts, encode.dtype)
        return Tally(measure_error(encode.cut.values(encode.own(data)), encode.dtype, decoded))


class _LostPartsError(StreamqError):
    pass


def _read(output: Folder, folder: str, piece: TunedPiece, sizes: Sequence[int]) -> list[Bytes]:
    name = f"{folder}/{piece.file}"
    try:
        data = output.read(Span(name, piece.offset, sum(sizes)))
    except MissingBytesError:
        data = np.empty(0, np.uint8)
    parts = np.split(data, list(itertools.accumulate(sizes[:-1])))
    if tuple(map(checksum, parts)) != piece.checksums:
        raise _LostPartsError(
            f"{output.locate(name)} changed after it was written. Check the filesystem, then run "
            "the same command again: it tunes what was lost."
        )
    return parts


class TunedParts:
    def __init__(self, output: Folder, folder: str, layout: Layout, source: str) -> None:
        """`source` is a checksum of all the weights, which the first record names."""
        self._output, self._folder, self._layout = output, folder, layout
        self.pieces: dict[int, TunedPiece] = {}
        self._last_record = source

    def recover(self, layer: int, matrices: Sequence[TunedMatrix]) -> bool:
        """Take up what an earlier run left of the next layer, if all of that is sound."""
        line = self._output.read_whole(self._record_name(layer)) or b""
        expected, _, text = line.partition(b" ")
        if expected != checksum(text).encode():
            return False
        try:
            record = msgspec.json.decode(text, type=_LayerRecord)
            header = record.version, record.below, list(record.pieces)
            if header != (VERSION, self._last_record, list(_numbers(matrices))):
                return False
            for number, piece in record.pieces.items():
                _read(self._output, self._folder, piece, self._sizes(number))
        except (*JSON_ERRORS, _LostPartsError):
            return False
        self.pieces |= record.pieces
        self._last_record = checksum(text)
        return True

    def write(self, matrix: TunedMatrix, parts: Sequence[Bytes]) -> None:
        sizes = np.array([self._sizes(number) for number in matrix.numbers])
        assert sizes.sum(0).tolist() == [part.size for part in parts]
        cut = (
            np.split(part, ends[:-1]) for part, ends in zip(parts, sizes.cumsum(0).T, strict=True)
        )
        pieces = list(zip(*cut, strict=True))
        data = np.concatenate([part for piece in pieces for part in piece])
        file, offset = checksum(data), 0
        self._store(f"{self._folder}/{file}", data)
        for number, piece in zip(matrix.numbers, pieces, strict=True):
            self.pieces[number] = TunedPiece(file, offset, tuple(map(checksum, piece)))
            offset += sum(part.size for part in piece)

    def read(self, matrix: TunedMatrix) -> list[Bytes]:
        pieces = (
            _read(self._output, self._folder, self.pieces[number], self._sizes(number))
            for number in matrix.numbers
        )
        return [np.concatenate(part) for part in zip(*pieces, strict=True)]

    def commit(self, layer: int, matrices: Sequence[TunedMatrix]) -> None:
        pieces = {number: self.pieces[number] for number in _numbers(matrices)}
        text = msgspec.json.encode(_LayerRecord(VERSION, self._last_record, pieces))
        self._last_record = checksum(text)
        self._store(self._record_name(layer), b"%b %b" % (self._last_record.encode(), text))

    def piece(self, piece: Piece) -> Piece:
        """As it is, unless it was tuned."""
        if (own := self.pieces.get(piece.number)) is None:
            return piece
        assert isinstance(piece.maker, Encode)
        maker = CopyTuned(piece.maker, self._output, self._folder, own)
        return msgspec.structs.replace(piece, maker=maker)

    def drop_other_results(self, receipts: Receipts) -> None:
        """A layer that was lost and tuned again may have come out otherwise."""
        for number, piece in self.pieces.items():
            if number in receipts and receipts[number].wrote != piece.checksums:
                del receipts[number]

    def _store(self, name: str, data: bytes | Bytes) -> None:
        self._output.replace(name, data, WORK)
        self._output.sync([name])

    def _record_name(self, layer: int) -> str:
        return f"{self._folder}/layer-{layer}"

    def _sizes(self, number: int) -> list[int]:
        index, piece = self._layout.find(number)
        return [span.size for span in self._layout.tensors[index].spans(piece)]


def _numbers(matrices: Sequence[TunedMatrix]) -> Iterator[int]:
    return (number for matrix in matrices for number in matrix.numbers)
