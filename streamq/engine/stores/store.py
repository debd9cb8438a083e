"""How an output is held, while it is written and once it is finished."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from streamq.containers.dtypes import Buffer
from streamq.containers.folder import Folder
from streamq.engine.makers import Slot
from streamq.engine.runners.runner import Runner
from streamq.engine.sinks import Sink
from streamq.engine.state.job_record import JobRecord, Owned
from streamq.engine.state.lock import Fence
from streamq.engine.state.receipt import Receipt, Receipts
from streamq.planning.layout import Layout
from streamq.planning.settings import Settings
from streamq.targets.target import WeightFile


@dataclass
class Store(ABC):
    """A finished output."""

    kind: ClassVar[str]
    has_file_per_part: ClassVar[bool]
    folder: Folder
    layout: Layout
    settings: Settings
    weight_files: Sequence[str]
    files: Sequence[str]  # The runtime's files that hold no weights.

    @abstractmethod
    def slots(self, number: int) -> tuple[Slot, ...]:
        """Where the parts of a piece are."""

    @abstractmethod
    def place_of(self, file: str) -> str:
        """The file that starts with the bytes of a runtime's file, or of its header."""

    def own_metadata(self) -> Iterator[tuple[str, bytes]]:
        """Files that the container itself needs."""
        return iter(())

    def chunk_sizes(self) -> Iterator[tuple[str, int]]:
        """Of the files that hold weights and that the manifest does not list."""
        return iter(())

    @abstractmethod
    def owned(self) -> Owned: ...

    @abstractmethod
    def disk_bytes(self, output_bytes: int, on_cluster: bool) -> int:
        """The most that a job holds on disk at one time, bar its manifest and journal."""

    @abstractmethod
    def draft(self, record: JobRecord, fence: Fence, weights: Sequence[WeightFile]) -> "Draft": ...


class Draft(ABC):
    """An output in progress. No loader takes it for a model until `publish` ends."""

    @abstractmethod
    def prepare(self) -> None:
        """Get ready for pieces, taking back whatever an interrupted `publish` did."""

    def open(self, files: Collection[str]) -> None:  # noqa: B027
        """Before any piece of these weight files is written."""

    @abstractmethod
    def slots(self, number: int) -> tuple[Slot, ...]: ...

    @abstractmethod
    def sink(self, on_cluster: bool) -> Sink: ...

    def assemble_some(self, receipts: Sequence[Receipt], runner: Runner) -> None:  # noqa: B027
        """Hears of new pieces, so that little is left for `finish_weights`."""

    @abstractmethod
    def finish_weights(
        self, receipts: Receipts, runner: Runner, files: Collection[str]
    ) -> None: ...

    @abstractmethod
    def add_files(self, files: Iterable[tuple[str, Buffer]]) -> None: ...

    @abstractmethod
    def publish(self, manifest: Buffer, absent: Collection[str]) -> None:
        """`absent` are weight files that lie elsewhere."""
