"""What a job makes. Quantizing, updating and exporting differ only in this."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence

from streamq.containers.checksums import checksum
from streamq.containers.folder import FileStat, Folder, Span
from streamq.engine.makers import Encode, Piece, Slot, Transfer
from streamq.engine.runners.runner import Runner
from streamq.engine.stage import Stage, Steps
from streamq.engine.state.manifest import FileRecord, Manifest
from streamq.engine.state.receipt import Receipts
from streamq.planning.layout import Layout
from streamq.planning.settings import Settings
from streamq.targets.target import WeightFile


class Work(ABC):
    layout: Layout
    settings: Settings
    fingerprint: str
    identity: dict[str, str]
    source: Folder
    source_is_whole_folder: bool
    source_files: dict[str, FileStat]  # As they were when the work was planned.
    source_bytes: int  # The sum of all pieces' reads.
    weight_files: list[WeightFile]
    file_names: list[str]
    output_bytes: int
    stages: Sequence[Stage] = ()
    # Of an update: pieces that are copied from the old output, its folder, and the weight files
    # that it has already, which are not written again.
    kept: Collection[int] = ()
    kept_in: Folder | None = None
    staying: Collection[str] = ()

    @abstractmethod
    def reading_order(self) -> Iterator[int]:
        """Every piece that is not `kept`, in an order that reads the source from start to end."""

    def in_steps(self, steps: Steps) -> list[tuple[int, list[range]]]:
        """For each step, the bytes and the numbers of the pieces that can be made after it."""
        raise NotImplementedError

    @abstractmethod
    def recipe_for(self, number: int) -> tuple[tuple[Span, ...], Encode | Transfer]:
        """What a piece reads, and how it is made from that."""

    def piece(self, number: int, slots: tuple[Slot, ...]) -> Piece:
        """Ready to be made, once the stages have run."""
        return Piece(number, *self.recipe_for(number), slots)

    @abstractmethod
    def read_file(self, name: str) -> bytes: ...

    @abstractmethod
    def manifest(self, receipts: Receipts, files: list[FileRecord]) -> bytes | bytearray: ...

    @abstractmethod
    def changes_since(self, manifest: Manifest, runner: Runner) -> list[str]:
        """How this work differs from that which made a finished output."""

    def refuse_unmeasured(self) -> None:  # noqa: B027
        """Raise if the stages have run, and the headers still have stand-ins for scales."""

    def remember(self, manifest_checksum: str) -> None:  # noqa: B027
        """Note that this work made the manifest, if that spares `changes_since` some reading."""

    def remember_results(self, manifest_checksum: str) -> None:  # noqa: B027
        """Keep what an update of the output would need of the source and of the stages."""

    def weight_file_records(self) -> list[FileRecord]:
        return [
            FileRecord(f.name, f.size, checksum(f.header), len(f.header)) for f in self.weight_files
        ]

    def recorded_files(self, records: list[FileRecord]) -> Iterator[tuple[str, bytes]]:
        """The other files, one in memory at a time. Each adds its record."""
        for name in self.file_names:
            data = self.read_file(name)
            records.append(FileRecord(name, len(data), checksum(data)))
            yield name, data


def identity_changes(before: dict[str, str], now: dict[str, str]) -> list[str]:
    if before == now:
        return []
    changed = [
        key
        for key in now | before
        if before.get(key) != now.get(key)
        and (not key.startswith("the version") or (key in before and key in now))
    ]
    # The layout follows from the rest, so it is only worth naming alone.
    causes = [key for key in changed if not key.startswith("the output's")] or changed
    return [
        f"{key} was {before.get(key, 'not given')}, and is now {now.get(key, 'not given')}"
        if key.startswith(("--", "the version"))
        else f"{key} changed"
        for key in causes
    ] or ["the kind of job changed"]
