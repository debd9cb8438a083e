"""Turns many short reads of remote files into a few long requests.

A request asks for the rest of a file, and is read only as far as someone needs it. All that
arrives passes through a temporary file of bounded size, so that readers may come back for it, or
take a layer's tensors in any order. The files must never change.
"""

import os
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from streamq.containers.dtypes import Bytes
from streamq.containers.folder import Span
from streamq.containers.local_folder import write_fully
from streamq.errors import os_failure
from streamq.sizes import GiB, MiB

SEGMENT = MiB // 4  # What is kept, or dropped, as one.
# Reading on through this much is better than another request. A request also begins at a multiple
# of it, so a pass in any order takes at most one for each such block that stays in the spool.
BLOCK = 128 * MiB
LARGEST_SPOOL = 4 * GiB
_SMALLEST_SPOOL = 16 * MiB
_MOST_STREAMS = 16

Chunks = Generator[bytes, None, None]


def spool_bytes() -> int:
    """Only a small share, since the temporary folder may lie in memory."""
    free = shutil.disk_usage(tempfile.gettempdir()).free
    return min(LARGEST_SPOOL, max(_SMALLEST_SPOOL, free // 8))


@dataclass(eq=False)
class _Stream:
    file: str
    at: int
    stop: int
    chunks: Chunks
    is_busy: bool = False
    _rest: bytearray = field(default_factory=bytearray)

    def next_segment(self) -> bytes:
        size = min(SEGMENT, self.stop - self.at)
        while len(self._rest) < size:
            self._rest += next(self.chunks)
        if self.at + size == self.stop:
            next(self.chunks, None)  # Only a reply that has ended frees its connection.
        data = bytes(memoryview(self._rest)[:size])
        del self._rest[:size]
        return data


class Spool:
    def __init__(self, request: Callable[[Span], Chunks]) -> None:
        self._request = request
        self._changed = threading.Condition()
        self._streams: list[_Stream] = []  # Here and below, the last was used last.
        self._held: OrderedDict[tuple[str, int], Span] = OrderedDict()
        self._file: IO[bytes] | None = None
        self._capacity = spool_bytes() // SEGMENT * SEGMENT
        self._block = min(BLOCK, self._capacity // 4) // SEGMENT * SEGMENT
        # How much may be fetched that nobody asked for. Each byte that is read earns another, so
        # samples from all over a model do not each cost a block.
        self._credit = self._capacity
        self._files = ExitStack()
        weakref.finalize(self, _close, self._files, self._streams).atexit = False

    def read(self, span: Span, file_size: int, is_onward: bool = False) -> Bytes:
        """A reader that `is_onward` will not come back for what lies before."""
        data, stop = np.empty(span.size, np.uint8), span.offset + span.size
        at = span.offset
        while at < stop:
            skip = at % SEGMENT
            part = self._segment(span, at - skip, file_size, is_onward)
            count = min(len(part) - skip, stop - at)
            data[at - span.offset :][:count] = np.frombuffer(part, np.uint8, count, skip)
            at += count
        with self._changed:
            self._credit = min(self._capacity, self._credit + span.size)
        return data

    def _segment(self, wanted: Span, start: int, file_size: int, is_onward: bool) -> bytes:
        key = wanted.file, start
        while True:
            with self._changed:
                if place := self._held.get(key):
                    assert self._file
                    self._held.move_to_end(key)
                    return os.pread(self._file.fileno(), place.size, place.offset)
                stream = self._stream_for(wanted, start, file_size, is_onward)
                if stream.is_busy:
                    self._changed.wait()
                    continue
                stream.is_busy, is_wanted = True, stream.at == start
                self._credit -= 0 if is_wanted else SEGMENT
            data = self._advance(stream)
            if is_wanted:
                return data

    def _stream_for(self, wanted: Span, start: int, file_size: int, is_onward: bool) -> _Stream:
        file, reach = wanted.file, min(self._block, self._credit)
        near = (
            each
            for each in self._streams
            if each.file == file and start - reach <= each.at <= start < each.stop
        )
        if stream := max(near, key=lambda each: each.at, default=None):
            self._streams.remove(stream)
        else:
            first = start
            while first % self._block and (file, first - SEGMENT) not in self._held:
                first -= SEGMENT
            first = start if is_onward or start - first > reach else first
            is_short = first == start and wanted.offset + wanted.size <= start + SEGMENT
            is_alone = is_short and (file, start - SEGMENT) not in self._held  # As a header is.
            stop = min(start + SEGMENT, file_size) if is_alone else file_size
            stream = _Stream(file, first, stop, self._request(Span(file, first, stop - first)))
            idle = [each for each in self._streams if not each.is_busy]
            for oldest in idle[:-_MOST_STREAMS]:
                self._end(oldest)
        self._streams.append(stream)
        return stream

    def _advance(self, stream: _Stream) -> bytes:
        data = None
        try:
            data = stream.next_segment()
            return data
        finally:
            with self._changed:
                self._changed.notify_all()
                start, stream.is_busy = stream.at, False
                stream.at += SEGMENT
                if data is None or stream.at >= stream.stop:
                    self._end(stream)
                if data is not None and (stream.file, start) not in self._held:
                    self._keep(stream.file, start, data)

    def _end(self, stream: _Stream) -> None:
        self._streams.remove(stream)
        stream.chunks.close()

    def _keep(self, file: str, start: int, data: bytes) -> None:
        offset = len(self._held) * SEGMENT
        if offset == self._capacity:
            offset = self._held.popitem(last=False)[1].offset
        try:
            self._file = self._file or self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            write_fully(self._file.fileno(), offset, data)
        except OSError as error:
            self._held.clear()  # Its places are no longer counted right.
            raise os_failure(error, tempfile.gettempdir(), setting="TMPDIR") from None
        self._held[file, start] = Span(file, offset, len(data))


def _close(files: ExitStack, streams: list[_Stream]) -> None:
    files.close()
    if streams:  # The collector may have interrupted a thread that holds the HTTP client's lock.
        closing = ExitStack()
        for stream in streams:
            closing.callback(stream.chunks.close)
        threading.Thread(target=closing.close, daemon=True).start()
