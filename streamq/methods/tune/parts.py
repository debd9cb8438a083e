"""What tuning leaves in a job's work folder, and the pieces that are copied from there.

Each matrix has a file, named by its content. Each layer has a record, written after its files,
that names the record before it: a layer is tuned on the outputs of those below, so it counts only
while they are the same.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from streamq.codecs.codec import measure_error
from streamq.codecs.packed import Packed
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import Bytes
from streamq.containers.folder import Folder, MissingBytesError, Span
from streamq.containers.limits import JSON_ERRORS
from streamq.engine.makers import Encode, Tally
from streamq.engine.stage import KeptWorkspace
from streamq.errors import StreamqError
from streamq.models.weights import Weight
from streamq.planning.layout import Layout

VERSION = 1


class TunedMatrix(NamedTuple):
    weight: Weight
    codec: Packed
    numbers: range  # Of its pieces.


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
    """A tuner `write`s each matrix of the `remaining` layers, and `commit`s them in order."""

    def __init__(
        self,
        workspace: KeptWorkspace,
        layout: Layout,
        layers: Mapping[int, Sequence[TunedMatrix]],
        source: str,
    ) -> None:
        """`source` is a checksum of all the weights, which the first record names."""
        self._workspace, self._layout, self.layers = workspace, layout, layers
        self._output, self._folder = workspace.fence.folder, workspace.subfolder
        self.pieces: dict[int, TunedPiece] = {}
        self._last_record = source
        self.remaining = list(itertools.dropwhile(self._recover, layers))
        sizes = {n: sum(m.weight.source_bytes for m in own) for n, own in layers.items()}
        done = sum(size for n, size in sizes.items() if n not in self.remaining)
        self._meter = workspace.runner.meter("tuning", sum(sizes.values()), done)

    def _recover(self, layer: int) -> bool:
        """Take up what an earlier run left of the next layer, if all of that is sound."""
        expected, _, text = self._workspace.load(f"layer-{layer}").partition(b" ")
        if expected != checksum(text).encode():
            return False
        try:
            record = msgspec.json.decode(text, type=_LayerRecord)
            header = record.version, record.below, list(record.pieces)
            if header != (VERSION, self._last_record, list(self._numbers(layer))):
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
        self._workspace.store(file, data)
        for number, piece in zip(matrix.numbers, pieces, strict=True):
            self.pieces[number] = TunedPiece(file, offset, tuple(map(checksum, piece)))
            offset += sum(part.size for part in piece)
        self._meter.advance(matrix.weight.source_bytes)

    def read(self, matrix: TunedMatrix) -> list[Bytes]:
        pieces = (
            _read(self._output, self._folder, self.pieces[number], self._sizes(number))
            for number in matrix.numbers
        )
        return [np.concatenate(part) for part in zip(*pieces, strict=True)]

    def commit(self, layer: int) -> None:
        self._workspace.check()
        pieces = {number: self.pieces[number] for number in self._numbers(layer)}
        text = msgspec.json.encode(_LayerRecord(VERSION, self._last_record, pieces))
        self._last_record = checksum(text)
        self._workspace.store(f"layer-{layer}", b"%b %b" % (self._last_record.encode(), text))

    def maker(self, number: int, encode: Encode) -> CopyTuned | None:
        piece = self.pieces.get(number)
        return CopyTuned(encode, self._output, self._folder, piece) if piece else None

    def _numbers(self, layer: int) -> Iterator[int]:
        return (number for matrix in self.layers[layer] for number in matrix.numbers)

    def _sizes(self, number: int) -> list[int]:
        index, piece = self._layout.find(number)
        return [span.size for span in self._layout.tensors[index].spans(piece)]
