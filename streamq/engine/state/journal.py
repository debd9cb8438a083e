"""The journal: one checksummed line for each receipt, written once the piece's bytes are durable.

Each run writes segments of its own, so nothing is ever appended to a torn line.
"""

import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import TracebackType
from typing import Self

import msgspec

from streamq.containers.checksums import checksum
from streamq.containers.folder import Folder, MissingBytesError, is_safe_name
from streamq.containers.limits import JSON_ERRORS
from streamq.containers.local_folder import LocalFolder
from streamq.engine.state.receipt import Receipt, Receipts

_PREFIX = "journal-"
# Workers wait while a receipt is older than this, so a slow disk cannot build up work to lose.
LONGEST_BACKLOG = 1.0
_PAUSE_ON_DISK = 0.05
_PAUSE_ON_OBJECTS = 0.5
_LARGEST_NUMBER = 2**62
_LARGEST_SUM = 1e100  # Sums of squares of float32 values lie between this and its reciprocal.
_LINE = re.compile(rb"^([0-9a-f]{16}) (.*)", re.MULTILINE)

_decode = msgspec.json.Decoder(Receipt).decode


def _segments(folder: Folder, job_folder: str) -> list[str]:
    names = (name for name in folder.list(job_folder) if name.startswith(_PREFIX))
    return sorted(name for name in names if name.removeprefix(_PREFIX).isdecimal())


def read_journal(folder: Folder, job_folder: str) -> Receipts:
    """Every whole line. A torn or garbled one only means that its piece is made again."""

    def read(name: str) -> bytes:
        with suppress(MissingBytesError):  # The job has just finished.
            return folder.read_whole(f"{job_folder}/{name}") or b""
        return b""

    receipts = Receipts()
    with ThreadPoolExecutor(1 if isinstance(folder, LocalFolder) else 16) as pool:
        for segment in pool.map(read, _segments(folder, job_folder)):
            for line in _LINE.finditer(segment):
                if line[1] == checksum(line[2]).encode():
                    with suppress(*JSON_ERRORS):
                        if _is_possible(receipt := _decode(line[2]), job_folder):
                            receipts[receipt.piece] = receipt
    return receipts


def remove_journal(folder: Folder, job_folder: str) -> None:
    folder.remove(names := [f"{job_folder}/{name}" for name in _segments(folder, job_folder)])
    folder.sync(names)


def _is_possible(receipt: Receipt, job_folder: str) -> bool:
    numbers = [receipt.piece, receipt.source_bytes, receipt.replaced]
    if staged := receipt.staged:
        if not (staged.file.startswith(f"{job_folder}/") and is_safe_name(staged.file)):
            return False
        numbers += staged.offset, staged.size
    sums = receipt.squared_error, receipt.squared_values
    return 0 <= min(numbers) <= max(numbers) <= _LARGEST_NUMBER and all(
        not total or 1 / _LARGEST_SUM <= total <= _LARGEST_SUM for total in sums
    )


class Journal:
    """Syncs data and appends receipts in the background. On exit it commits all that it holds.

    `check_source` gets the files that receipts were read from, and raises to keep those out.
    """

    def __init__(
        self,
        folder: Folder,
        job_folder: str,
        check_source: Callable[[set[str]], None],
        after_commit: Callable[[list[Receipt]], None] = lambda _: None,
    ) -> None:
        self._after_commit = after_commit
        self._folder, self._job_folder, self._check_source = folder, job_folder, check_source
        existing = _segments(folder, job_folder)
        self._segment = int(existing[-1].removeprefix(_PREFIX)) + 1 if existing else 1
        self._length = 0
        self._changed = threading.Condition()
        self._receipts: list[Receipt] = []
        self._unsynced: set[str] = set()
        self._read: set[str] = set()
        self._waiting_since: list[float] = []  # For the batch in commit, and for the next.
        self._closing = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._commit_forever, name="journal", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        if self._failure and kind is None:
            raise self._failure

    def add(self, receipts: list[Receipt], unsynced: Iterable[str], read: Iterable[str]) -> None:
        with self._changed:
            if not self._receipts:
                self._waiting_since.append(time.monotonic())
                self._changed.notify_all()
            self._receipts += receipts
            self._unsynced.update(unsynced)
            self._read.update(read)
            self._changed.wait_for(lambda: self._failure or not self._is_behind())
            if self._failure:
                raise self._failure

    def _is_behind(self) -> bool:
        return any(time.monotonic() - since > LONGEST_BACKLOG for since in self._waiting_since)

    def _commit_forever(self) -> None:
        pause = _PAUSE_ON_DISK if isinstance(self._folder, LocalFolder) else _PAUSE_ON_OBJECTS
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._receipts or self._closing)
                    receipts, self._receipts = self._receipts, []
                    unsynced, self._unsynced = self._unsynced, set()
                    read, self._read = self._read, set()
                if not receipts:
                    return
                due = time.monotonic() + pause
                self._check_source(read)
                self._folder.sync(unsynced)
                self._append(b"".join(map(_line, receipts)))
                self._after_commit(receipts)
                with self._changed:
                    del self._waiting_since[0]
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._closing, due - time.monotonic())
        except BaseException as failure:
            with self._changed:
                self._failure = failure
                self._changed.notify_all()

    def _append(self, lines: bytes) -> None:
        name = f"{self._job_folder}/{_PREFIX}{self._segment:08}"
        if not isinstance(self._folder, LocalFolder):  # Objects cannot be appended to.
            self._folder.replace(name, lines, self._job_folder)
            self._segment += 1
            return
        if not self._length:
            self._folder.create(name, b"")
        self._folder.write_at(name, self._length, lines)
        self._length += len(lines)
        self._folder.sync([name])


def _line(receipt: Receipt) -> bytes:
    text = msgspec.json.encode(receipt)
    return b"%b %b\n" % (checksum(text).encode(), text)
