"""Work that comes before encoding. The engine gives it resuming, progress and the cluster."""

import os
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from streamq.containers.dtypes import Buffer, Bytes
from streamq.containers.folder import FileStat, Folder, Span
from streamq.containers.local_folder import write_fully
from streamq.engine.makers import Encode, Maker, Piece
from streamq.engine.runners.resources import Resources
from streamq.engine.runners.runner import Runner
from streamq.engine.state.job_record import WORK
from streamq.engine.state.journal import Journal, read_journal, remove_journal
from streamq.engine.state.lock import Fence
from streamq.engine.state.receipt import Receipt, Receipts
from streamq.engine.tasks import Made
from streamq.errors import InputError, StreamqError, explained_os_errors
from streamq.models.weights import Weight
from streamq.planning.memory import MemoryNeeds
from streamq.results import ExpertCoverage


class Steps(ABC):
    """A stage that is under way, and goes through the source a layer at a time."""

    count: int
    done: int

    @abstractmethod
    def step_of(self, weight: Weight) -> int:
        """After which the weight's pieces can be made. The last, if the stage never reads it."""

    @abstractmethod
    def take(self, source: Folder) -> None:
        """The next step. It is called from one thread, while pieces are made from others."""

    @abstractmethod
    def stop(self) -> None:
        """Makes `take` end soon."""


class Stage(ABC):
    """`run` may be killed at any point. Run again, it takes up what its workspace holds."""

    name: str  # Of its folder among a job's files, so it is part of the stored format.
    disk_bytes = 0
    core_seconds = 0.0  # Expected, where that is far more than encoding takes.
    coverage: ExpertCoverage | None = None  # Once it has run the model.
    warnings: Sequence[str] = ()
    # Pieces that a second run might make otherwise. A repair cannot mend those.
    unrepeatable: Collection[int] = ()

    @abstractmethod
    def run(self, workspace: "Workspace") -> None: ...

    def begin(self, workspace: "Workspace") -> Steps | None:
        """For a job's last stage: runs it, or leaves steps to take between the job's pieces."""
        self.run(workspace)
        return None

    def fit(
        self, needs: MemoryNeeds, resources: Resources, output: Folder
    ) -> tuple[MemoryNeeds, Resources]:
        """Adds memory that only this machine can tell. It may refuse the cap, or the model."""
        return needs, resources

    def maker(self, number: int, encode: Encode) -> Maker | None:
        """What makes a piece from the stage's results, in place of encoding it."""
        return None

    def outdates(self, receipt: Receipt) -> bool:
        """Whether a finished piece came from other results than the stage has now."""
        return False

    def keep(self) -> str | None:
        """Once it has run: gives its results to `keep_result`, and returns their name."""
        return None

    def recall(self, name: str) -> bool:
        """Before it runs: whether it has found those results, and will use them as they are."""
        return False


class ChangedSourceError(StreamqError):
    pass


@dataclass
class Workspace:
    """Where a stage runs if it has no output to write to: for a dry run, or a repair.

    Its files lie in one temporary file with no name, so even a killed run leaves nothing.
    """

    runner: Runner
    source: Folder
    source_files: Mapping[str, FileStat]  # As they were when the work was planned.
    cure: str = "Run the same command again."  # For a source that changes meanwhile.

    def __post_init__(self) -> None:
        self._starts: dict[str, int] = {}

    def check(self, names: Iterable[str] | None = None) -> None:
        """Call it before keeping a result: the source, or these files of it, may have changed."""
        for name in sorted(
            self.source_files.keys() & (self.source_files if names is None else names)
        ):
            if getattr(self.source.stat(name), "stamp", None) != self.source_files[name].stamp:
                found = f"{self.source.locate(name)} changed while it was being read"
                raise ChangedSourceError(f"{found}. {self.cure}")

    def path(self, name: str) -> str:
        return name

    def locate(self, name: str) -> str:
        return f"A temporary file in {tempfile.gettempdir()}"

    def load(self, name: str) -> bytes:
        """What an earlier run stored, or nothing. It may be damaged, so a stage checks it."""
        return b""

    def store(self, name: str, data: Buffer) -> None:
        with explained_os_errors(tempfile.gettempdir(), setting="TMPDIR"):
            if not self._starts:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._starts[name] = os.fstat(self._file.fileno()).st_size
            write_fully(self._file.fileno(), self._starts[name], data)

    def read(self, span: Span) -> Bytes:
        start = self._starts[span.file] + span.offset
        return np.frombuffer(os.pread(self._file.fileno(), span.size, start), np.uint8)

    def clear(self) -> None:
        self._starts.clear()

    def pinned(self) -> str | None:
        """The checksum of the result that finished pieces used. None if there are none."""
        return None

    def drop_pieces(self) -> None:
        """Has the job make all its pieces again, even if it is killed next."""

    def pin(self, checksum: str, refusal: str, earlier: Collection[str] = ()) -> None:
        """For a result that bears on pieces: refuses one unlike what finished pieces used.

        A result that grows has the checksums of its `earlier` states, which they may have used.
        """

    def scan(self, label: str, numbers: Iterable[int], piece: Callable[[int], Piece]) -> Receipts:
        """Makes pieces that write nothing, for their receipts. It skips those that it has."""
        return self._scan(label, numbers, piece, Receipts(), None, lambda _: None)

    def _scan(
        self,
        label: str,
        numbers: Iterable[int],
        piece: Callable[[int], Piece],
        receipts: Receipts,
        fence: Fence | None,
        record: Callable[[Made], None],
    ) -> Receipts:
        if not (remaining := [number for number in numbers if number not in receipts]):
            return receipts
        done = sum(receipt.source_bytes for receipt in receipts.values())
        meter = self.runner.meter(label, done + sum(piece(n).size for n in remaining), done)
        self.runner.scan(meter, self.source, map(piece, remaining), receipts, fence, record)
        return receipts


@dataclass(kw_only=True)
class KeptWorkspace(Workspace):
    """A subfolder among an output's work files, which outlasts the run."""

    fence: Fence
    subfolder: str
    pin_file: str | None = None  # None before there is a job.
    receipts: Receipts = field(default_factory=Receipts)  # The job's.
    job_folder: str = ""

    def check(self, names: Iterable[str] | None = None) -> None:
        self.fence.check()
        super().check(names)

    def path(self, name: str) -> str:
        return f"{self.subfolder}/{name}"

    def locate(self, name: str) -> str:
        return self.fence.folder.locate(self.path(name))

    def load(self, name: str) -> bytes:
        return self.fence.folder.read_whole(self.path(name)) or b""

    def store(self, name: str, data: Buffer) -> None:
        self._write(self.path(name), data)

    def read(self, span: Span) -> Bytes:
        return self.fence.folder.read(Span(self.path(span.file), span.offset, span.size))

    def clear(self) -> None:
        self.fence.folder.remove_tree(self.subfolder)

    def pinned(self) -> str | None:
        if self.pin_file is None or not self.receipts:
            return None
        return (self.fence.folder.read_whole(self.pin_file) or b"").decode("latin-1")

    def drop_pieces(self) -> None:
        remove_journal(self.fence.folder, self.job_folder)
        self.receipts.clear()

    def pin(self, checksum: str, refusal: str, earlier: Collection[str] = ()) -> None:
        if self.pin_file is None or (used := self.pinned()) == checksum:
            return
        if used is not None and used not in earlier:
            raise InputError(f"{self.fence.folder.locate()} holds an unfinished job {refusal}")
        self._write(self.pin_file, checksum.encode())

    def scan(self, label: str, numbers: Iterable[int], piece: Callable[[int], Piece]) -> Receipts:
        receipts = read_journal(self.fence.folder, self.subfolder)
        with Journal(self.fence.folder, self.subfolder, super().check) as journal:

            def record(made: Made) -> None:
                journal.add(made.receipts, (), made.source_files)

            return self._scan(label, numbers, piece, receipts, self.fence, record)

    def _write(self, path: str, data: Buffer) -> None:
        self.fence.folder.replace(path, data, WORK)
        self.fence.folder.sync([path])
