"""Encodes each layer right after a stage has read it, so that the source is read only once.

One thread fetches layers, one takes the stage's steps, and the caller draws the pieces' tasks. All
three give their heavy work to the runner, and run only as far ahead as there is room to keep what
has been read: in the page cache, or for a remote source in files beside the job's.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple, Self

from streamq import notices
from streamq.containers.fetched import Fetch, Fetched, runs_of, windows_of
from streamq.containers.folder import Folder, Span
from streamq.containers.local_folder import LocalFolder
from streamq.engine.runners.machine import default_memory_cap
from streamq.engine.runners.runner import Pending, Runner
from streamq.engine.stage import Steps
from streamq.sizes import GiB, MiB, format_size

_LAYERS_AT_ONCE = 3  # One each is fetched, estimated and encoded,
_LEAST_AT_ONCE = GiB // 2  # or more if they are small.
_MOST_LANES = 4
_BYTES_FOR_A_LANE = 256 * MiB  # The Hub counts requests, and each lane takes its own.
_PATIENCE = 0.02


class Scratch(NamedTuple):
    folder: LocalFolder
    prefix: str  # Of its files' names.
    room: int


class Pipeline:
    def __init__(
        self,
        steps: Steps,
        sizes: Sequence[int],
        reads: Callable[[int], list[Span]],
        source: Folder,
        scratch: Scratch | None,
        runner: Runner,
    ) -> None:
        """`reads` gives the spans that a step's pieces read, and `sizes` has their sums."""
        self._steps, self._reads, self._source, self._runner = steps, reads, source, runner
        self._scratch = None if source.is_local or runner.is_cluster else scratch
        # The stage reads nothing of the last step's pieces, nor for the steps that it has taken.
        self._sizes = [size * (steps.done <= n < steps.count - 1) for n, size in enumerate(sizes)]
        self._room = max(_LEAST_AT_ONCE, _LAYERS_AT_ONCE * max(self._sizes))
        if not runner.is_cluster:
            self._room = min(
                self._room, self._scratch.room if self._scratch else default_memory_cap()
            )
        if self._scratch and max(self._sizes) > self._room:
            notices.tell(
                f"{self._scratch.folder.locate()} has no room for a layer of "
                f"{format_size(max(self._sizes))} beside the output, so it is fetched twice."
            )
        self._held: dict[int, int] = {}
        self._changed, self._has_ended = threading.Condition(), False
        self._threads = [ThreadPoolExecutor(1, thread_name_prefix=n) for n in ("fetch", "steps")]

    def __enter__(self) -> Self:
        fetcher, stepper = self._threads
        fetched: list[Future[Folder]] = []
        self._ready: list[Future[Folder]] = []
        for step in range(self._steps.count):
            fetched.append(fetcher.submit(_after, fetched[-1:], self._fetch, step))
            self._ready.append(
                stepper.submit(_after, self._ready[-1:], self._take, step, fetched[-1])
            )
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()
        self._steps.stop()
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)
        for step in list(self._held):
            self.release(step)

    def source_for(self, step: int) -> Folder | None:
        """Where its pieces read from. None, after a short wait, if the stage is not so far."""
        return self._ready[step].result() if wait([self._ready[step]], _PATIENCE).done else None

    def release(self, step: int) -> None:
        """Once its pieces are made."""
        if self._scratch:
            self._scratch.folder.remove([f"{self._scratch.prefix}{step}"])
        with self._changed:
            self._held.pop(step, None)
            self._changed.notify_all()

    def _take(self, step: int, fetched: Future[Folder]) -> Folder:
        source = fetched.result()
        if step >= self._steps.done:
            self._steps.take(source)
        return source

    def _fetch(self, step: int) -> Folder:
        if not (size := self._sizes[step]):
            return self._source
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    self._has_ended
                    or not self._held
                    or sum(self._held.values()) + size <= self._room
                )
            )
            self._refuse_ended()
            self._held[step] = size
        if self._runner.is_cluster or size > self._room:
            return self._source
        runs = runs_of(self._reads(step))
        if not self._scratch:
            self._source.read_ahead(takewhile(lambda _: not self._has_ended, windows_of(runs)))
            return self._source
        folder, file = self._scratch.folder, f"{self._scratch.prefix}{step}"
        folder.resize(file, 0)
        fetched = Fetched(self._source, runs, folder, file)
        self._download(fetched.fetches(), size)
        return fetched

    def _download(self, fetches: list[Fetch], size: int) -> None:
        """In lanes that each go through their part in order."""
        lanes = min(_MOST_LANES, self._runner.slots)
        if self._source.is_spooled:
            lanes = min(lanes, 1 + size // _BYTES_FOR_A_LANE)
        length = -(-len(fetches) // lanes)
        running: deque[Pending[None]] = deque()
        try:
            for fetch in (each for step in range(length) for each in fetches[step::length]):
                self._refuse_ended()
                if len(running) == lanes:
                    running.popleft().result()
                running.append(self._runner.submit(fetch))
            while running:
                running.popleft().result()
        finally:
            for each in running:  # None may write to a file that has been removed.
                with suppress(Exception):
                    each.result()

    def _refuse_ended(self) -> None:
        if self._has_ended:
            raise CancelledError


def _after(before: list[Future[Folder]], action: Callable[..., Folder], *given: object) -> Folder:
    for each in before:
        each.result()  # It raises what stopped that step.
    return action(*given)
