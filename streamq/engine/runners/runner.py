"""What the engine asks of a scheduler."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from streamq.containers.folder import FileStat, Folder, Span
from streamq.engine.makers import Piece
from streamq.engine.sinks import Discard, Sink
from streamq.engine.state.lock import Fence
from streamq.engine.state.receipt import Receipts
from streamq.engine.tasks import Hashed, HashPieces, Item, Made, MakePieces
from streamq.results import Progress

Result = TypeVar("Result")
_Given = TypeVar("_Given", covariant=True)


class Pending(Protocol[_Given]):
    def done(self) -> bool: ...

    def cancel(self) -> object: ...

    def result(self) -> _Given: ...


class Meter:
    """Counts the bytes of one stage for the progress callback."""

    def __init__(self, progress: Progress | None, name: str, total: int, done: int = 0) -> None:
        self._progress, self._name, self._total, self._done = progress, name, total, done
        self._lock = threading.Lock()
        self.advance(0)

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size
            if self._progress and self._total:
                self._progress(self._name, self._done, self._total)


class Runner(ABC):
    is_cluster: bool
    sends_tasks: bool  # To other processes.
    slots: int  # How many tasks run at once.
    driver_threads = 1  # For work that no task can do.
    progress: Progress | None
    warnings: Sequence[str] = ()  # Of what happened to its workers.

    @abstractmethod
    def admit(self, source: Folder, files: Mapping[str, FileStat], fence: Fence | None) -> None:
        """Make sure that whoever runs tasks sees this source, and the fence's output."""

    @abstractmethod
    def run(
        self, tasks: Iterable[Callable[[], Result] | None], collect: Callable[[Result], None]
    ) -> None:
        """Tasks are drawn lazily, and None says that the next is not ready yet.

        `collect` may be called from several threads. A task may have a `read_ahead` method.
        """

    @abstractmethod
    def submit(self, task: Callable[[], Result]) -> Pending[Result]:
        """From any thread. It goes before the tasks of a `run` that have not started."""

    @abstractmethod
    def batches(
        self, source: Folder, pieces: Iterable[Item], size: Callable[[Item], int]
    ) -> Iterator[list[Item]]:
        """Each task's share of pieces that come in the order of the source."""

    def meter(self, name: str, total: int, done: int = 0) -> Meter:
        return Meter(self.progress, name, total, done)

    def hash_pieces(
        self,
        meter: Meter,
        folder: Folder,
        pieces: Iterator[tuple[int, Sequence[Span]]],
        collect: Callable[[int, tuple[str | None, ...]], None],
        whole_files: bool = False,
    ) -> None:
        def take(results: list[Hashed]) -> None:
            for result in results:
                collect(result.number, result.checksums)
            meter.advance(sum(result.size for result in results))

        groups = self.batches(folder, pieces, lambda piece: sum(s.size for s in piece[1]))
        self.run((HashPieces(folder, group, whole_files) for group in groups), take)

    def scan(
        self,
        meter: Meter,
        source: Folder,
        pieces: Iterable[Piece],
        receipts: Receipts,
        fence: Fence | None = None,
        record: Callable[[Made], None] = lambda _: None,
        sink: Sink | None = None,
    ) -> None:
        """Makes pieces apart from a job's writing. What goes to a `sink` is synced at once."""

        def collect(made: Made) -> None:
            receipts.update((receipt.piece, receipt) for receipt in made.receipts)
            record(made)
            meter.advance(sum(receipt.source_bytes for receipt in made.receipts))

        groups = self.batches(source, pieces, lambda piece: piece.size)
        tasks = (MakePieces(source, g, sink or Discard(), fence, sync=bool(sink)) for g in groups)
        self.run(tasks, collect)
