"""The tasks. Each is a batch of pieces, is the same on a thread and on a worker, and can repeat."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from streamq.containers.checksums import checksum
from streamq.containers.dtypes import Bytes
from streamq.containers.fetched import runs_of
from streamq.containers.folder import Folder, MissingBytesError, Span
from streamq.engine.makers import Piece, Slot
from streamq.engine.sinks import Sink
from streamq.engine.state.lock import Fence
from streamq.engine.state.receipt import Receipt

Item = TypeVar("Item")

MOST_PIECES_IN_TASK = 64


def batches(
    items: Iterable[Item], size: Callable[[Item], int], limit: int, stretch: int = 1
) -> Iterator[list[Item]]:
    """Of `limit` bytes. They may hold `stretch` times the usual number of pieces."""
    batch: list[Item] = []
    filled = 0
    for item in items:
        batch.append(item)
        filled += size(item)
        if filled >= limit or len(batch) == stretch * MOST_PIECES_IN_TASK:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


def read_pieces(source: Folder, reads: Sequence[Sequence[Span]]) -> Iterator[list[Bytes]]:
    buffers = source.read_each([span for spans in reads for span in spans])
    return (list(itertools.islice(buffers, len(spans))) for spans in reads)


def consecutive(staged: Span, slots: Sequence[Slot]) -> tuple[Slot, ...]:
    """Where each part of a staged piece lies."""
    starts = itertools.accumulate((slot.size for slot in slots), initial=staged.offset)
    return tuple(Slot(staged.file, at, slot.size) for slot, at in zip(slots, starts, strict=False))


class Made(NamedTuple):
    receipts: list[Receipt]
    unsynced: set[str]
    source_files: set[str]


class Outlet:
    """Makes one task's pieces for one sink."""

    def __init__(self, source: Folder, sink: Sink, fence: Fence | None, sync: bool) -> None:
        self._source, self._sink = source, sink.for_one_attempt()
        self._fence, self._sync = fence, sync
        self._made = Made([], set(), set())

    def make(self, piece: Piece, data: list[Bytes], read: tuple[str, ...], buffer: Bytes) -> None:
        ends = itertools.accumulate(slot.size for slot in piece.writes)
        parts = [buffer[end - s.size : end] for s, end in zip(piece.writes, ends, strict=True)]
        sums, replaced = piece.maker.make(self._source, data, parts)
        data.clear()  # Unmap this window before the next is mapped.
        staged = self._sink.write(piece.writes, parts)
        wrote, (receipts, written, source_files) = tuple(map(checksum, parts)), self._made
        written.update([staged.file] if staged else (slot.file for slot in piece.writes))
        source_files.update(span.file for span in piece.reads)
        receipts.append(Receipt(piece.number, piece.size, read, wrote, *sums, staged, replaced))

    def close(self) -> None:
        self._sink.close()

    def made(self) -> Made:
        if self._sync and self._fence:
            self._fence.folder.sync(self._made.unsynced)
            self._made.unsynced.clear()
        return self._made


def buffer_for(pieces: Iterable[Piece]) -> Bytes:
    return np.empty(max(sum(slot.size for slot in piece.writes) for piece in pieces), np.uint8)


@dataclass(frozen=True)
class MakePieces:
    source: Folder
    pieces: list[Piece]
    sink: Sink
    fence: Fence | None = None
    sync: bool = False  # A worker must: the driver cannot sync another host's cache.

    def read_ahead(self) -> None:
        self.source.read_ahead(runs_of(span for piece in self.pieces for span in piece.reads))

    def __call__(self) -> Made:
        if self.fence:
            self.fence.check()
        buffer = buffer_for(self.pieces)
        inputs = read_pieces(self.source, [piece.reads for piece in self.pieces])
        with closing(Outlet(self.source, self.sink, self.fence, self.sync)) as outlet:
            for piece, data in zip(self.pieces, inputs, strict=True):
                outlet.make(piece, data, tuple(map(checksum, data)), buffer)
        return outlet.made()


class Hashed(NamedTuple):
    number: int
    size: int
    checksums: tuple[str | None, ...]  # None for what is missing, cut short or wrongly padded.


@dataclass(frozen=True)
class HashPieces:
    folder: Folder
    pieces: list[tuple[int, Sequence[Span]]]
    whole_files: bool = False  # Whether each span, with its padding, must be all of its file.

    def read_ahead(self) -> None:
        if not self.whole_files:
            spans = (Span(s.file, s.offset, s.size) for _, own in self.pieces for s in own)
            self.folder.read_ahead(runs_of(spans))

    def __call__(self) -> list[Hashed]:
        return [
            Hashed(number, sum(span.size for span in spans), tuple(map(self._hash, spans)))
            for number, spans in self.pieces
        ]

    def _hash(self, span: Span) -> str | None:
        size = span.size + (span.padding if isinstance(span, Slot) else 0)
        try:
            data = self.folder.read(Span(span.file, span.offset, size))
        except MissingBytesError:
            return None
        if self.whole_files and getattr(self.folder.stat(span.file), "size", None) != size:
            return None
        return None if data[span.size :].any() else checksum(data[: span.size])
