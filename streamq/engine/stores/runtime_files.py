"""The runtime's own files. They grow in the work folder, and are published by renaming."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from streamq.containers.dtypes import Buffer
from streamq.containers.local_folder import LocalFolder
from streamq.engine.assembly import FinishFile, StagedFile
from streamq.engine.makers import Slot
from streamq.engine.runners.runner import Pending, Runner
from streamq.engine.sinks import InPlace, Sink, Staged
from streamq.engine.state.job_record import JobRecord, Owned
from streamq.engine.state.lock import Fence
from streamq.engine.state.manifest import MANIFEST
from streamq.engine.state.receipt import Receipt, Receipts
from streamq.engine.stores.store import Draft, Store
from streamq.engine.tasks import consecutive
from streamq.sizes import MiB
from streamq.targets.target import WeightFile

WORTH_COPYING = 128 * MiB  # Of staged parts, into a weight file that is still being made.


class RuntimeFiles(Store):
    kind = "the runtime's files"
    has_file_per_part = False

    def slots(self, number: int) -> tuple[Slot, ...]:
        tensor, piece = self.layout.find(number)
        return tuple(
            Slot(s.file, s.offset, s.size) for s in self.layout.tensors[tensor].spans(piece)
        )

    def place_of(self, file: str) -> str:
        return file

    def owned(self) -> Owned:
        # What a loader opens first comes last: the config, or with none the first weight file.
        *others, last = (*self.weight_files, *self.files) if self.files else self.weight_files[::-1]
        return Owned((*others, MANIFEST, last))

    def disk_bytes(self, output_bytes: int, on_cluster: bool) -> int:
        return output_bytes + on_cluster * sum(tensor.size for tensor in self.layout.tensors)

    def draft(self, record: JobRecord, fence: Fence, weights: Sequence[WeightFile]) -> Draft:
        assert isinstance(self.folder, LocalFolder)
        return FilesDraft(self, self.folder, record, fence, weights)


@dataclass
class FilesDraft(Draft):
    store: RuntimeFiles
    folder: LocalFolder
    record: JobRecord
    fence: Fence
    weights: Sequence[WeightFile]

    def __post_init__(self) -> None:
        # By weight file: staged parts that wait, and the one task that is copying others.
        self._waiting: dict[str, list[StagedFile]] = defaultdict(list)
        self._copying: dict[str, tuple[Pending[int], list[str]]] = {}
        self._placed: set[tuple[str, str]] = set()  # A weight file's name and a staged file's.

    @cached_property
    def work_names(self) -> dict[str, str]:
        names = enumerate(self.store.owned().files)
        return {name: f"{self.record.folder}/{number:05}.part" for number, name in names}

    def prepare(self) -> None:
        self.folder.make_folder(self.record.folder)
        if self.record.publishing:
            for name in reversed(self.work_names):
                if self.folder.stat(name):
                    self.folder.move(name, self.work_names[name])
                    self.folder.sync([self.work_names[name]])

    def open(self, files: Collection[str]) -> None:
        for file in self._among(files):
            self.folder.resize(self.work_names[file.name], file.size)

    def _among(self, files: Collection[str]) -> list[WeightFile]:
        names = set(files)
        return [file for file in self.weights if file.name in names]

    def discard(self, files: Collection[str], receipts: Iterable[Receipt]) -> None:
        """With their staged parts. A staged file that others share makes those pieces again."""
        self.folder.remove({each.staged.file for each in receipts if each.staged})
        self.folder.remove(map(self.work_names.__getitem__, files))

    def slots(self, number: int) -> tuple[Slot, ...]:
        slots = self.store.slots(number)
        return tuple(Slot(self.work_names[slot.file], slot.offset, slot.size) for slot in slots)

    def sink(self, on_cluster: bool) -> Sink:
        return Staged(self.folder, self.record.folder) if on_cluster else InPlace(self.folder)

    def assemble_some(self, receipts: Sequence[Receipt], runner: Runner) -> None:
        if not (staged := receipts[0].staged):
            return
        for file, parts in self._by_weight_file(staged.file, receipts).items():
            (waiting := self._waiting[file]).append(parts)
            is_busy = file in self._copying and not self._copying[file][0].done()
            if (
                not is_busy
                and sum(part[1] for each in waiting for part in each.parts) >= WORTH_COPYING
            ):
                self._await_copying(file)
                encoded = list(map(msgspec.msgpack.encode, self._waiting.pop(file)))
                task = FinishFile(self.folder, self.fence, self.work_names[file], None, encoded)
                self._copying[file] = runner.submit(task), [each.name for each in waiting]

    def _await_copying(self, file: str) -> None:
        if (copying := self._copying.pop(file, None)) and copying[0].result():
            self._placed.update((file, name) for name in copying[1])

    def finish_weights(self, receipts: Receipts, runner: Runner, files: Collection[str]) -> None:
        pieces_in: dict[str, list[int]] = defaultdict(list)
        total, pieces = 0, self.store.layout.pieces_by_file()
        for file in files:
            self._await_copying(file)
            for number in (number for numbers in pieces.get(file, ()) for number in numbers):
                if (span := receipts[number].staged) and (file, span.file) not in self._placed:
                    pieces_in[span.file].append(number)
                    total += span.size
        staged: dict[str, list[bytes]] = defaultdict(list)
        for name, numbers in pieces_in.items():
            for file, parts in self._by_weight_file(name, (receipts[n] for n in numbers)).items():
                staged[file].append(msgspec.msgpack.encode(parts))
        tasks = (
            FinishFile(self.folder, self.fence, self.work_names[f.name], f.header, staged[f.name])
            for f in self._among(files)
        )
        runner.run(tasks, runner.meter("assembling", total).advance)

    def _by_weight_file(self, name: str, receipts: Iterable[Receipt]) -> dict[str, StagedFile]:
        found: dict[str, StagedFile] = defaultdict(lambda: StagedFile(name, []))
        for receipt in receipts:
            assert receipt.staged
            slots = self.store.slots(receipt.piece)
            places = consecutive(receipt.staged, slots)
            for place, slot, wrote in zip(places, slots, receipt.wrote, strict=True):
                found[slot.file].parts.append((place.offset, slot.size, slot.offset, wrote))
        return found

    def add_files(self, files: Iterable[tuple[str, Buffer]]) -> None:
        for name, data in files:
            self.folder.replace(self.work_names[name], data, self.record.folder)

    def publish(self, manifest: Buffer, absent: Collection[str]) -> None:
        self.add_files([(MANIFEST, manifest)])
        *earlier, last = (name for name in self.work_names if name not in absent)
        for names in (earlier, [last]):  # The config may appear only once the rest is durable.
            for name in names:
                self.folder.move(self.work_names[name], name)
            self.folder.sync(names)
