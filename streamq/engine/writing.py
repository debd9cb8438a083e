"""The second half of a job, once it is locked and its stages have run: pieces, then publishing."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from streamq.containers.folder import Folder, Span
from streamq.containers.local_folder import LocalFolder
from streamq.engine.disk import disk_needed
from streamq.engine.makers import Piece
from streamq.engine.ownership import refuse_taken_names, remove_owned
from streamq.engine.pipeline import Pipeline, Scratch
from streamq.engine.resume import drop_lost_pieces, find_lost_pieces
from streamq.engine.runners.runner import Meter, Runner
from streamq.engine.stage import Steps, Workspace
from streamq.engine.state.job_record import RECORD, JobRecord, write_record
from streamq.engine.state.journal import Journal
from streamq.engine.state.lock import Fence
from streamq.engine.state.manifest import Headline, decode_headline, file_checksums
from streamq.engine.state.receipt import Receipt, Receipts
from streamq.engine.stores.runtime_files import FilesDraft
from streamq.engine.stores.store import Store
from streamq.engine.tasks import Made, MakePieces
from streamq.engine.work import Work
from streamq.errors import StreamqError

_FETCHED = "fetched-"
CURE = "Run the same command again: it checks the work so far against the file as it is now."
# Given a weight file's name and its checksum from `file_checksums`: is it safe somewhere else?
Elsewhere = Callable[[str, str], bool]


@dataclass(frozen=True)
class Outcome:
    manifest: Headline
    pieces_resumed: int
    already_finished: bool = False


class Writing:
    """`run` does all in one go. A release takes the steps itself, for several jobs at once."""

    def __init__(
        self,
        work: Work,
        store: Store,
        runner: Runner,
        record: JobRecord,
        receipts: Receipts,
        fence: Fence,
        elsewhere: Elsewhere | None = None,
        steps: Steps | None = None,
    ) -> None:
        self._steps = steps
        self.work, self.store, self.runner = work, store, runner
        self.record, self.receipts, self.fence = record, receipts, fence
        self.pieces_of = work.layout.pieces_by_file()
        self.absent = set(work.staying)  # Weight files that this job need not publish.
        if elsewhere:
            self.absent |= {n for n, own in self.whole_files().items() if elsewhere(n, own)}
        self.draft = store.draft(record, fence, work.weight_files)
        self.draft.prepare()
        self._remove_absent()
        here = (n for name in self.files for n in self.numbers_in(name) if n in receipts)
        drop_lost_pieces(store, self.draft, receipts, here, runner)
        self._resumed = len(work.kept) + sum(number not in work.kept for number in receipts)

    @property
    def files(self) -> list[str]:
        return [file.name for file in self.work.weight_files if file.name not in self.absent]

    def numbers_in(self, file: str) -> Iterator[int]:
        return (number for numbers in self.pieces_of.get(file, ()) for number in numbers)

    def whole_files(self) -> dict[str, str]:
        """The checksum of each weight file that has all its receipts."""
        receipts = self.receipts
        return file_checksums(
            self.work.weight_file_records(),
            self.work.layout,
            lambda number: receipts[number].wrote if number in receipts else None,
        )

    def has_begun(self, file: str) -> bool:
        assert isinstance(self.draft, FilesDraft)
        return self.store.folder.stat(self.draft.work_names[file]) is not None

    def bytes_on_disk(self) -> int:
        """Those that its weight files take so far, with their staged parts."""
        assert isinstance(self.draft, FilesDraft)
        staged = {receipt.staged.file for receipt in self.receipts.values() if receipt.staged}
        names = [*staged, *map(self.draft.work_names.__getitem__, self.files)]
        paths = map(self.draft.folder.path, names)
        return sum(path.stat().st_blocks * 512 for path in paths if path.exists())

    def piece(self, number: int) -> Piece:
        return self.work.piece(number, self.draft.slots(number))

    def run(self) -> Outcome:
        work, done = self.work, sum(receipt.source_bytes for receipt in self.receipts.values())
        meter = self.runner.meter("writing", work.source_bytes, done)
        self.open_files(self.files, meter)
        if self._steps:
            self._make_in_steps(self._steps, meter)
        else:
            self._make(self._tasks(work.source, self._lacking(work.reading_order())), meter)
        return self.finish()

    def _lacking(self, numbers: Iterable[int]) -> Iterator[int]:
        return (number for number in numbers if number not in self.receipts)

    def _make_in_steps(self, steps: Steps, meter: Meter) -> None:
        work, output = self.work, self.store.folder
        runs = work.in_steps(steps)
        by_step = [list(self._lacking(chain.from_iterable(own))) for _, own in runs]
        step_of = {number: step for step, own in enumerate(by_step) for number in own}
        left, lock = list(map(len, by_step)), threading.Lock()

        def reads(step: int) -> list[Span]:
            return [span for number in by_step[step] for span in work.recipe_for(number)[0]]

        def tasks() -> Iterator[MakePieces | None]:
            for step, numbers in enumerate(by_step):
                while not (source := pipeline.source_for(step)):
                    yield None
                yield from self._tasks(source, numbers)

        def note(made: Made) -> None:
            with lock:
                left[step := step_of[made.receipts[0].piece]] -= len(made.receipts)
                if not left[step]:
                    pipeline.release(step)

        scratch = None
        if isinstance(output, LocalFolder) and not work.kept:  # An update reads little twice.
            prefix = f"{self.record.folder}/{_FETCHED}"
            names = (f"{self.record.folder}/{name}" for name in output.list(self.record.folder))
            output.remove(name for name in names if name.startswith(prefix))
            needed = max(0, disk_needed(work, self.store, False) - output.used_bytes())
            scratch = Scratch(output, prefix, (output.free_bytes() - needed) * 9 // 10)
        sizes = [size * bool(own) for (size, _), own in zip(runs, by_step, strict=True)]
        with Pipeline(steps, sizes, reads, work.source, scratch, self.runner) as pipeline:
            self._make(tasks(), meter, note)

    def open_files(self, files: Collection[str], meter: Meter) -> None:
        """They get their size, and the pieces that they keep from an earlier output."""
        self.draft.open(files)
        if origin := self.work.kept_in:
            kept = (n for file in files for n in self.numbers_in(file) if n in self.work.kept)
            self._make(self._tasks(origin, self._lacking(kept)), meter)

    def _tasks(self, source: Folder, numbers: Iterable[int]) -> Iterator[MakePieces]:
        runner, sink = self.runner, self.draft.sink(self.runner.is_cluster)
        for batch in runner.batches(source, map(self.piece, numbers), lambda piece: piece.size):
            yield MakePieces(source, batch, sink, self.fence, sync=runner.is_cluster)

    def _make(
        self,
        tasks: Iterable[MakePieces | None],
        meter: Meter,
        note: Callable[[Made], None] = lambda _: None,
    ) -> None:
        with self.journal() as record:

            def collect(made: Made) -> None:
                record(made)
                note(made)
                meter.advance(sum(receipt.source_bytes for receipt in made.receipts))

            self.runner.run(tasks, collect)

    @contextmanager
    def journal(self) -> Iterator[Callable[[Made], None]]:
        """Gives what takes a task's result. On exit, all that it took is durable."""
        output = self.store.folder

        def evict(synced: list[Receipt]) -> None:
            if isinstance(output, LocalFolder) and not self.runner.is_cluster:
                output.evict(slot for each in synced for slot in self.draft.slots(each.piece))

        def record(made: Made) -> None:
            self.receipts.update((receipt.piece, receipt) for receipt in made.receipts)
            journal.add(made.receipts, made.unsynced, made.source_files)
            self.draft.assemble_some(made.receipts, self.runner)

        # Receipts must be true of the recorded stamps: a file that is swapped may be swapped back.
        with Journal(output, self.record.folder, self._refuse_changed_source, evict) as journal:
            yield record

    def close_files(self, files: Collection[str]) -> dict[str, Path]:
        """Finishes them ahead of the job, and rehashes them, since they are about to leave."""
        assert isinstance(self.draft, FilesDraft)
        self.draft.finish_weights(self.receipts, self.runner, files)
        numbers = (number for file in files for number in self.numbers_in(file))
        if find_lost_pieces(
            self.store, numbers, self.draft.slots, self.receipts, self.runner, "finished files"
        ):
            raise StreamqError(
                f"{self.store.folder.locate()} has a file that changed after it was written. "
                "Check the filesystem, then run the same command again."
            )
        return {file: self.draft.folder.path(self.draft.work_names[file]) for file in files}

    def remove_files(self, files: Collection[str]) -> None:
        """Once they are safe elsewhere."""
        self.absent.update(files)
        self._remove_absent()

    def _remove_absent(self) -> None:
        if isinstance(self.draft, FilesDraft) and self.absent:
            own = (self.receipts.get(n) for file in self.absent for n in self.numbers_in(file))
            self.draft.discard(self.absent, filter(None, own))

    def finish(self) -> Outcome:
        work, draft, record, output = self.work, self.draft, self.record, self.store.folder
        draft.finish_weights(self.receipts, self.runner, self.files)
        files = work.weight_file_records()
        draft.add_files(work.recorded_files(files))
        self._refuse_changed_source(work.source_files)
        manifest = work.manifest(self.receipts, files)
        headline = decode_headline(manifest)
        work.remember_results(headline.checksum)  # Now, since a finished job has lost them.

        self.fence.check()
        if not self.store.has_file_per_part:
            refuse_taken_names(output, record.owned.files)
        remove_owned(output, record.inherited)  # Again, after the old job's late tasks.
        write_record(output, replace(record, publishing=True))
        draft.publish(manifest, self.absent)
        output.remove([RECORD])
        output.sync([RECORD])
        work.remember(headline.checksum)
        return Outcome(headline, self._resumed)

    def _refuse_changed_source(self, names: Iterable[str]) -> None:
        Workspace(self.runner, self.work.source, self.work.source_files, CURE).check(names)
