"""What a stage that chooses codes leaves in a job's work folder, and the pieces copied from there.

Pieces lie in files that are named by their content. Each layer has a record, written after its
files, that names the record before it: a layer's codes follow from the outputs of those below, so
it counts only while they are the same.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from streamq.codecs.codec import Codec, measure_error
from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.dtypes import Bytes
from streamq.containers.folder import Folder, MissingBytesError, Span
from streamq.containers.limits import JSON_ERRORS
from streamq.engine.conversion import Conversion
from streamq.engine.makers import Encode, Piece, Tally
from streamq.engine.runners.runner import Meter
from streamq.engine.stage import KeptWorkspace, Workspace
from streamq.engine.state.receipt import Receipt
from streamq.errors import StreamqError
from streamq.models.weights import Weight
from streamq.planning.layout import Layout

VERSION = 1


class ChosenMatrix(NamedTuple):
    weight: Weight
    codec: Codec
    numbers: range  # Of its pieces.


class ChosenPiece(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Its parts lie one after another."""

    file: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    offset: Annotated[int, msgspec.Meta(ge=0)]
    checksums: tuple[str, ...]


class _LayerRecord(msgspec.Struct, frozen=True):
    version: int
    below: str  # The checksum of the record before this one.
    pieces: dict[int, ChosenPiece]


class CopyChosen(msgspec.Struct, frozen=True, gc=False):
    """Makes a piece from its stored parts. The source is read only to measure the error."""

    encode: Encode
    output: Folder
    folder: str
    piece: ChosenPiece

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> Tally:
        stored = _read(self.output, self.folder, self.piece, [part.size for part in parts])
        for part, own in zip(parts, stored, strict=True):
            part[:] = own
        encode = self.encode
        decoded = encode.bound_codec.decode(parts, encode.dtype)
        return Tally(measure_error(encode.cut.values(encode.own(data)), encode.dtype, decoded))


class _CheckValues(msgspec.Struct, frozen=True, gc=False):
    """Makes no bytes. Hours of work should not end at a NaN."""

    encode: Encode

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> Tally:
        self.encode.checked_values(source, self.encode.own(data))
        self.encode.refuse_other_twin(source, data)
        return Tally()


def checked_source(work: Conversion, workspace: Workspace) -> str:
    """A checksum of all the weights: any may bear on the result, so the journal has them all."""

    def piece(number: int) -> Piece:
        reads, encode = work.recipe_for(number)
        return Piece(number, reads, _CheckValues(encode), ())

    receipts = workspace.scan("checking the weights", work.reading_order(), piece)
    return combined_checksum(each for n in sorted(receipts) for each in receipts[n].read)


def in_one_file(pieces: Mapping[int, Sequence[Bytes]]) -> tuple[str, Bytes, dict[int, ChosenPiece]]:
    """The file's name, its bytes, and each piece's place."""
    data = np.concatenate([part for parts in pieces.values() for part in parts])
    file, offset, places = checksum(data), 0, {}
    for number, parts in pieces.items():
        places[number] = ChosenPiece(file, offset, tuple(map(checksum, parts)))
        offset += sum(part.size for part in parts)
    return file, data, places


def layers_chosen(output: Folder, job_folder: str) -> int:
    stages = (name for name, entry in output.list(job_folder).items() if entry.is_folder)
    names = (name for stage in stages for name in output.list(f"{job_folder}/{stage}"))
    return sum(bool(re.fullmatch("layer-[0-9]+", name)) for name in names)


class _LostPartsError(StreamqError):
    pass


def _read(output: Folder, folder: str, piece: ChosenPiece, sizes: Sequence[int]) -> list[Bytes]:
    name = f"{folder}/{piece.file}"
    try:
        data = output.read(Span(name, piece.offset, sum(sizes)))
    except MissingBytesError:
        data = np.empty(0, np.uint8)
    parts = np.split(data, list(itertools.accumulate(sizes[:-1])))
    if tuple(map(checksum, parts)) != piece.checksums:
        raise _LostPartsError(
            f"{output.locate(name)} changed after it was written. Check the filesystem, then run "
            "the same command again: it makes again what was lost."
        )
    return parts


class ChosenParts:
    """A stage stores the pieces of the `remaining` layers, and `commit`s those in order."""

    def __init__(
        self,
        workspace: KeptWorkspace,
        layout: Layout,
        layers: Mapping[int, Sequence[ChosenMatrix]],
        source: str,
        before: float = math.inf,
    ) -> None:
        """The first record names `source`. Only layers `before` that number are taken up."""
        self._workspace, self._layout, self.layers = workspace, layout, layers
        self._output, self._folder = workspace.fence.folder, workspace.subfolder
        self.pieces: dict[int, ChosenPiece] = {}
        self.last_record = source
        self.remaining = list(
            itertools.dropwhile(lambda n: n < before and self._recover(n), layers)
        )

    def meter(self, label: str) -> Meter:
        """It counts the matrices' bytes in the source."""
        sizes = {n: sum(m.weight.source_bytes for m in own) for n, own in self.layers.items()}
        done = sum(size for n, size in sizes.items() if n not in self.remaining)
        return self._workspace.runner.meter(label, sum(sizes.values()), done)

    def _recover(self, layer: int) -> bool:
        """Take up what an earlier run left of the next layer, if all of that is sound."""
        expected, _, text = self._workspace.load(f"layer-{layer}").partition(b" ")
        if expected != checksum(text).encode():
            return False
        try:
            record = msgspec.json.decode(text, type=_LayerRecord)
            header = record.version, record.below, list(record.pieces)
            if header != (VERSION, self.last_record, list(self._numbers(layer))):
                return False
            for number, piece in record.pieces.items():
                _read(self._output, self._folder, piece, self._sizes(number))
        except (*JSON_ERRORS, _LostPartsError):
            return False
        self.pieces |= record.pieces
        self.last_record = checksum(text)
        return True

    def write(self, matrix: ChosenMatrix, parts: Sequence[Bytes]) -> None:
        sizes = np.array([self._sizes(number) for number in matrix.numbers])
        assert sizes.sum(0).tolist() == [part.size for part in parts]
        cut = (
            np.split(part, ends[:-1]) for part, ends in zip(parts, sizes.cumsum(0).T, strict=True)
        )
        self.store(dict(zip(matrix.numbers, zip(*cut, strict=True), strict=True)))

    def store(self, pieces: Mapping[int, Sequence[Bytes]]) -> None:
        file, data, places = in_one_file(pieces)
        self._workspace.store(file, data)
        self.pieces.update(places)

    def read(self, matrix: ChosenMatrix) -> list[Bytes]:
        pieces = (
            _read(self._output, self._folder, self.pieces[number], self._sizes(number))
            for number in matrix.numbers
        )
        return [np.concatenate(part) for part in zip(*pieces, strict=True)]

    def commit(self, layer: int) -> None:
        self._workspace.check()
        pieces = {number: self.pieces[number] for number in self._numbers(layer)}
        text = msgspec.json.encode(_LayerRecord(VERSION, self.last_record, pieces))
        self.last_record = checksum(text)
        self._workspace.store(f"layer-{layer}", b"%b %b" % (self.last_record.encode(), text))

    def maker(self, number: int, encode: Encode) -> CopyChosen | None:
        piece = self.pieces.get(number)
        return CopyChosen(encode, self._output, self._folder, piece) if piece else None

    def outdates(self, receipt: Receipt) -> bool:
        """A layer that was lost and made again may have come out otherwise."""
        piece = self.pieces.get(receipt.piece)
        return piece is not None and piece.checksums != receipt.wrote

    def _numbers(self, layer: int) -> Iterator[int]:
        return (number for matrix in self.layers[layer] for number in matrix.numbers)

    def _sizes(self, number: int) -> list[int]:
        index, piece = self._layout.find(number)
        return [span.size for span in self._layout.tensors[index].spans(piece)]
