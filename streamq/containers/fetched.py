"""Some of a remote folder's bytes in a local file, for readers that each need them."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from streamq.containers.dtypes import Bytes
from streamq.containers.folder import WINDOW_BYTES, FileStat, Folder, Span
from streamq.containers.local_folder import LocalFolder


def runs_of(spans: Iterable[Span]) -> list[Span]:
    """In order. Those that touch or overlap become one."""
    runs: list[Span] = []
    for span in sorted(spans):
        if runs and (last := runs[-1]).file == span.file and span.offset <= last.offset + last.size:
            size = max(last.size, span.offset + span.size - last.offset)
            runs[-1] = Span(last.file, last.offset, size)
        else:
            runs.append(span)
    return runs


def windows_of(runs: Iterable[Span]) -> Iterator[Span]:
    for run in runs:
        for at in range(0, run.size, WINDOW_BYTES):
            yield Span(run.file, run.offset + at, min(WINDOW_BYTES, run.size - at))


class Fetched(Folder):
    """It reads as its source does, and goes there for what it lacks."""

    is_local = True

    def __init__(self, source: Folder, runs: list[Span], scratch: LocalFolder, file: str) -> None:
        self._source, self._runs, self._scratch, self._file = source, runs, scratch, file
        self._starts = [0, *itertools.accumulate(run.size for run in runs)]

    def fetches(self) -> list["Fetch"]:
        """They fill its file, which must exist."""
        windows = list(windows_of(self._runs))
        starts = itertools.accumulate((window.size for window in windows), initial=0)
        return [
            Fetch(self._source, window, self._scratch, self._file, start)
            for window, start in zip(windows, starts, strict=False)
        ]

    def read(self, span: Span) -> Bytes:
        index = (
            bisect.bisect(self._runs, (span.file, span.offset), key=lambda r: (r.file, r.offset))
            - 1
        )
        run = self._runs[index]
        skip = span.offset - run.offset
        if index < 0 or run.file != span.file or skip + span.size > run.size:
            return self._source.read(span)
        return self._scratch.read(Span(self._file, self._starts[index] + skip, span.size))

    def locate(self, name: str = "") -> str:
        return self._source.locate(name)

    def stat(self, name: str) -> FileStat | None:
        return self._source.stat(name)

    def list(self, subfolder: str = "") -> dict[str, FileStat]:
        return self._source.list(subfolder)

    def _read_only(self, *_: object) -> NoReturn:
        raise NotImplementedError

    create = replace = remove = remove_tree = remove_if_empty = sync = _read_only  # type: ignore[assignment]


@dataclass(frozen=True)
class Fetch:
    source: Folder
    span: Span
    scratch: LocalFolder
    file: str
    offset: int

    def __call__(self) -> None:
        [data] = self.source.read_each([self.span])
        self.scratch.write_at(self.file, self.offset, data)
