"""A job from start to end: check, lock, resume or begin, make the pieces, publish.

It may be killed between any two lines. The record is written before anything that it owns, and
removing it is the one step that finishes the job.
"""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from streamq.containers.checksums import checksum
from streamq.containers.folder import Folder
from streamq.containers.gguf_output import GgufOutput
from streamq.containers.local_folder import LocalFolder
from streamq.engine.conversion import Conversion
from streamq.engine.makers import Piece
from streamq.engine.ownership import (
    refuse_foreign_files,
    refuse_overlap,
    refuse_taken_names,
    remove_owned,
)
from streamq.engine.preparation import Preparation
from streamq.engine.resume import drop_lost_pieces, source_changes
from streamq.engine.runners.runner import Runner
from streamq.engine.state import job_record
from streamq.engine.state.job_record import RECORD, WORK, JobRecord, Owned, write_record
from streamq.engine.state.journal import Journal, read_journal
from streamq.engine.state.lock import Fence, locked, remove_job_folders
from streamq.engine.state.manifest import FileRecord, Headline, decode_headline, read_manifest
from streamq.engine.state.receipt import Receipt, Receipts
from streamq.engine.stores.finished import Finished, with_manifest
from streamq.engine.stores.store import Draft, Store
from streamq.engine.tasks import Made, MakePieces, batches
from streamq.engine.tuned_parts import TunedParts
from streamq.engine.tuned_stage import Tuner
from streamq.engine.work import Work, identity_changes
from streamq.errors import InputError, StreamqError, bulleted
from streamq.sizes import format_size

_BOOKKEEPING_PER_PIECE = 700  # Bytes of journal and manifest, generously.
_BOOKKEEPING_PER_TENSOR = 1500


@dataclass(frozen=True)
class Outcome:
    manifest: Headline
    pieces_resumed: int
    already_finished: bool = False


def disk_needed(work: Work, store: Store, on_cluster: bool) -> int:
    layout = work.layout
    tuned = work.plan.tuned.tensors if isinstance(work, Conversion) and work.plan.tuned else ()
    return (
        store.disk_bytes(work.output_bytes, on_cluster)
        + sum(tensor.size for tensor in layout.tensors if tensor.name in tuned)
        + layout.piece_count * _BOOKKEEPING_PER_PIECE
        + len(layout.tensors) * _BOOKKEEPING_PER_TENSOR
    )


class Job:
    def __init__(
        self, work: Work, store: Store, runner: Runner, restart: bool, tuner: Tuner | None = None
    ) -> None:
        self.tuner = tuner
        self.work, self.store, self.runner, self.restart = work, store, runner, restart
        self.output = store.folder
        self.identity = {**work.identity, "the kind of output": store.kind}
        self.stamps = {name: entry.stamp for name, entry in work.source_files.items()}

    def run(self) -> Outcome:
        work = self.work
        refuse_overlap(self.output, work.source, work.source_files, work.source_is_whole_folder)
        # A refusal, or a job with nothing to do, leaves the output as it is: look before locking.
        earlier = self.survey()
        if isinstance(earlier, Finished) and not self.restart and not self.output.list(WORK):
            self.output.remove_if_empty(WORK)
            return self._confirm(earlier)
        del earlier
        with locked(self.output) as fence:
            earlier = self.survey()
            if isinstance(earlier, Finished) and not self.restart:
                return self._confirm(earlier)
            self.runner.admit(work.source, work.source_files, fence)
            if isinstance(earlier, JobRecord) and not self.restart:
                record, receipts = self._resume(earlier)
            else:
                record, receipts = self._begin(earlier), Receipts()
            del earlier
            return self._complete(self._clear(record), receipts, fence)

    def survey(self) -> JobRecord | Finished | None:
        """What the output holds now. Refuses if the job could not go on from there."""
        earlier: JobRecord | Finished | None = job_record.read_record(self.output)
        if earlier is None and (manifest := read_manifest(self.output)):
            earlier = with_manifest(self.output, manifest).refuse_replaced()
            self.restart |= _is_deleted(earlier)
            if not self.restart:
                return earlier
        refuse_foreign_files(self.output, _owned_by(earlier))
        if isinstance(earlier, JobRecord) and not self.restart:
            self._refuse_changes(identity_changes(earlier.identity, self.identity), "unfinished")
        self._refuse_small_disk()
        return earlier

    def _refuse_changes(self, changes: list[str], state: str) -> None:
        if changes:
            raise InputError(
                f"{self.output.locate()} holds another job, {state}:{bulleted(changes, 5)}"
                "Undo the change, choose another output, or add --restart to replace that job."
            )

    def _refuse_small_disk(self) -> None:
        if not isinstance(self.output, LocalFolder):
            return
        needed = disk_needed(self.work, self.store, self.runner.is_cluster)
        free = self.output.free_bytes()
        # All that the folder holds is ours, and is either kept or removed.
        if needed > free and (needed := needed - self.output.used_bytes()) > free:
            raise StreamqError(
                f"{self.output.locate()} needs {needed:,} bytes of disk ({format_size(needed)}), "
                f"and {free:,} are free ({format_size(free)}). Free some, or choose another disk."
            )

    def _confirm(self, finished: Finished) -> Outcome:
        self._refuse_changes(self.work.changes_since(finished.manifest, self.runner), "finished")
        evident = finished.evident_problems()
        if problems := [f"{self.output.shown(name)}: {why}" for name, why in evident.items()]:
            raise StreamqError(
                f"{self.output.locate()} was finished, but has changed since:{bulleted(problems)}"
                "Mend it with `streamq verify OUT --source SRC --repair`, or add --restart."
            )
        return Outcome(finished.manifest, self.work.layout.piece_count, already_finished=True)

    def _resume(self, record: JobRecord) -> tuple[JobRecord, Receipts]:
        receipts = read_journal(self.output, record.folder)
        prepared = (record.peaks_folder, record.tuning_folder)
        for each in (receipts, *(read_journal(self.output, folder) for folder in prepared)):
            self._refuse_changes(source_changes(self.work, record, each, self.runner), "unfinished")
        if record.stamps != self.stamps:
            record = write_record(self.output, replace(record, stamps=self.stamps))
        return record, receipts

    def _begin(self, earlier: JobRecord | Finished | None) -> JobRecord:
        record = JobRecord(
            version=job_record.VERSION,
            id=uuid.uuid4().hex,
            fingerprint=self.work.fingerprint,
            identity=self.identity,
            pieces=self.work.layout.piece_count,
            source_bytes=self.work.source_bytes,
            stamps=self.stamps,
            owned=self.store.owned(),
            inherited=_owned_by(earlier),
            cleared=earlier is None,
        )
        return write_record(self.output, record)

    def _clear(self, record: JobRecord) -> JobRecord:
        """Remove what earlier jobs wrote."""
        remove_job_folders(self.output, keep=record.folder)
        if record.cleared:
            return record
        remove_owned(self.output, record.inherited)
        # The old job's late tasks may still add chunks, but no other file.
        inherited = Owned(arrays=(record.inherited - record.owned).arrays)
        return write_record(self.output, replace(record, inherited=inherited, cleared=True))

    def _complete(self, record: JobRecord, receipts: Receipts, fence: Fence) -> Outcome:
        tuned = None
        if isinstance(self.work, Conversion):
            tuned = Preparation(
                self.work, self.output, record, self.runner, fence, self._refuse_changed_source
            ).run(receipts, self.tuner)
        draft = self.store.draft(record, fence, self.work.weight_files)
        draft.prepare()
        drop_lost_pieces(self.store, draft, receipts, self.runner)
        resumed = len(receipts)
        self._make_pieces(record, draft, receipts, fence, tuned)
        draft.finish_weights(receipts, self.runner)

        files = weight_file_records(self.work)
        draft.add_files(recorded_files(self.work, files))
        self._refuse_changed_source(self.stamps)
        manifest = self.work.manifest(receipts, files)

        fence.check()
        if not self.store.has_file_per_part:
            refuse_taken_names(self.output, record.owned.files)
        remove_owned(self.output, record.inherited)  # Again, after the old job's late tasks.
        write_record(self.output, replace(record, publishing=True))
        draft.publish(manifest)
        self.output.remove([RECORD])
        self.output.sync([RECORD])
        headline = decode_headline(manifest)
        self.work.remember(headline.checksum)
        return Outcome(headline, resumed)

    def _make_pieces(
        self,
        record: JobRecord,
        draft: Draft,
        receipts: Receipts,
        fence: Fence,
        tuned: TunedParts | None,
    ) -> None:
        work, runner = self.work, self.runner
        done = sum(receipt.source_bytes for receipt in receipts.values())
        stage = runner.stage("writing", work.source_bytes, done)
        pieces: Iterable[Piece] = (
            Piece(number, *work.recipe_for(number), draft.slots(number))
            for number in work.reading_order()
            if number not in receipts
        )
        if tuned:
            pieces = map(tuned.piece, pieces)
        sink = draft.sink(runner.is_cluster)
        tasks = (
            MakePieces(work.source, batch, sink, fence, sync=runner.is_cluster)
            for batch in batches(pieces, lambda piece: piece.size, runner.task_bytes)
        )

        def evict(synced: list[Receipt]) -> None:
            if isinstance(self.output, LocalFolder) and not runner.is_cluster:
                self.output.evict(slot for each in synced for slot in draft.slots(each.piece))

        # Receipts must be true of the recorded stamps: a file that is swapped may be swapped back.
        with Journal(self.output, record.folder, self._refuse_changed_source, evict) as journal:

            def collect(made: Made) -> None:
                receipts.update((receipt.piece, receipt) for receipt in made.receipts)
                journal.add(made.receipts, made.unsynced, made.source_files)
                stage.advance(sum(receipt.source_bytes for receipt in made.receipts))

            runner.run(tasks, collect)

    def _refuse_changed_source(self, names: Iterable[str]) -> None:
        source = self.work.source
        for name in sorted(self.stamps.keys() & names):
            if getattr(source.stat(name), "stamp", None) != self.stamps[name]:
                raise StreamqError(
                    f"{source.locate(name)} changed while it was being read. Run the same command "
                    "again: it checks the work so far against the file as it is now."
                )


def earlier_method(output: Folder) -> str | None:
    """That of the job which the output holds. What is wrong there is for the job to report."""
    with suppress(StreamqError):
        if record := job_record.read_record(output):
            return record.identity.get("--method")
        if (manifest := read_manifest(output)) and not _is_deleted(with_manifest(output, manifest)):
            return manifest.settings.method
    return None


def _is_deleted(finished: Finished) -> bool:
    """Deleting a GGUF file is how people start again."""
    folder = finished.store.folder
    return isinstance(folder, GgufOutput) and not any(map(folder.stat, finished.store.weight_files))


def weight_file_records(work: Work) -> list[FileRecord]:
    return [
        FileRecord(f.name, f.size, checksum(f.header), len(f.header)) for f in work.weight_files
    ]


def recorded_files(work: Work, records: list[FileRecord]) -> Iterator[tuple[str, bytes]]:
    """The other files, one in memory at a time. Each adds its record."""
    for name in work.file_names:
        data = work.read_file(name)
        records.append(FileRecord(name, len(data), checksum(data)))
        yield name, data


def _owned_by(earlier: JobRecord | Finished | None) -> Owned:
    if isinstance(earlier, JobRecord):
        # Until they are published, the runtime's files lie in the work folder. One of the same
        # name outside it is someone else's.
        written = earlier.owned if earlier.publishing or earlier.owned.arrays else Owned()
        # What may still be loadable goes last, and so is removed first.
        return earlier.inherited + written if earlier.cleared else written + earlier.inherited
    return earlier.store.owned() if earlier else Owned()
