"""A job from start to end: check, lock, resume or begin, make the pieces, publish.

It may be killed between any two lines. The record is written before anything that it owns, and
removing it is the one step that finishes the job.
"""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.engine.disk import refuse_small_disk
from streamq.engine.ownership import (
    refuse_foreign_files,
    refuse_overlap,
    refuse_taken_names,
    remove_owned,
)
from streamq.engine.resume import (
    Earlier,
    drop_lost_pieces,
    is_deleted,
    owned_by,
    read_earlier,
    source_changes,
)
from streamq.engine.runners.runner import Runner
from streamq.engine.stage import KeptWorkspace, Stage, Workspace
from streamq.engine.state import job_record
from streamq.engine.state.job_record import EARLY, RECORD, WORK, JobRecord, Owned, write_record
from streamq.engine.state.journal import Journal, read_journal
from streamq.engine.state.lock import Fence, locked, remove_job_folders
from streamq.engine.state.manifest import Headline, decode_headline
from streamq.engine.state.receipt import Receipt, Receipts
from streamq.engine.stores.finished import Finished
from streamq.engine.stores.store import Draft, Store
from streamq.engine.tasks import Made, MakePieces
from streamq.engine.work import Work, identity_changes
from streamq.errors import InputError, StreamqError, bulleted

_CURE = "Run the same command again: it checks the work so far against the file as it is now."


@dataclass(frozen=True)
class Outcome:
    manifest: Headline
    pieces_resumed: int
    already_finished: bool = False


class Job:
    def __init__(self, work: Work, store: Store, runner: Runner, restart: bool) -> None:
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
            outcome = self._run_locked(fence)
            self.output.remove_tree(EARLY)
            return outcome

    def _run_locked(self, fence: Fence) -> Outcome:
        earlier = self.survey()
        if isinstance(earlier, Finished) and not self.restart:
            return self._confirm(earlier)
        self.runner.admit(self.work.source, self.work.source_files, fence)
        if isinstance(earlier, JobRecord) and not self.restart:
            record, receipts = self._resume(earlier)
        else:
            record, receipts = self._begin(earlier), Receipts()
        del earlier
        return self._complete(self._clear(record), receipts, fence)

    def survey(self) -> Earlier:
        """What the output holds now. Refuses if the job could not go on from there."""
        earlier = read_earlier(self.output)
        if isinstance(earlier, Finished):
            self.restart |= is_deleted(self.output, earlier.manifest)
            if not self.restart:
                return earlier
        refuse_foreign_files(self.output, owned_by(earlier), self.store.owned().files)
        if isinstance(earlier, JobRecord) and not self.restart:
            self._refuse_changes(identity_changes(earlier.identity, self.identity), "unfinished")
        refuse_small_disk(self.work, self.store, self.runner.is_cluster)
        return earlier

    def _refuse_changes(self, changes: list[str], state: str) -> None:
        if changes:
            raise InputError(
                f"{self.output.locate()} holds another job, {state}:{bulleted(changes, 5)}"
                "Undo the change, choose another output, or add --restart to replace that job."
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
        prepared = (f"{record.folder}/{stage.name}" for stage in self.work.stages)
        for each in (receipts, *(read_journal(self.output, folder) for folder in prepared)):
            self._refuse_changes(source_changes(self.work, record, each, self.runner), "unfinished")
        if record.stamps != self.stamps:
            record = write_record(self.output, replace(record, stamps=self.stamps))
        return record, receipts

    def _begin(self, earlier: Earlier) -> JobRecord:
        record = JobRecord(
            version=job_record.VERSION,
            id=uuid.uuid4().hex,
            fingerprint=self.work.fingerprint,
            identity=self.identity,
            pieces=self.work.layout.piece_count,
            source_bytes=self.work.source_bytes,
            stamps=self.stamps,
            owned=self.store.owned(),
            inherited=owned_by(earlier),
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
        for stage in self.work.stages:
            self._run_stage(stage, record, receipts, fence)
        self.work.refuse_unmeasured()
        draft = self.store.draft(record, fence, self.work.weight_files)
        draft.prepare()
        drop_lost_pieces(self.store, draft, receipts, self.runner)
        resumed = len(receipts)
        self._make_pieces(record, draft, receipts, fence)
        draft.finish_weights(receipts, self.runner)

        files = self.work.weight_file_records()
        draft.add_files(self.work.recorded_files(files))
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

    def _run_stage(self, stage: Stage, record: JobRecord, receipts: Receipts, fence: Fence) -> None:
        own, early = f"{record.folder}/{stage.name}", f"{EARLY}/{stage.name}"
        stage.run(
            KeptWorkspace(
                self.runner,
                self.work.source,
                self.work.source_files,
                _CURE,
                fence=fence,
                subfolder=early if self.output.list(early) else own,
                pin_file=f"{own}-used",
                has_pieces=bool(receipts),
            )
        )
        for receipt in list(filter(stage.outdates, receipts.values())):
            del receipts[receipt.piece]

    def _make_pieces(
        self, record: JobRecord, draft: Draft, receipts: Receipts, fence: Fence
    ) -> None:
        work, runner = self.work, self.runner
        done = sum(receipt.source_bytes for receipt in receipts.values())
        meter = runner.meter("writing", work.source_bytes, done)
        pieces = (
            work.piece(number, draft.slots(number))
            for number in work.reading_order()
            if number not in receipts
        )
        sink = draft.sink(runner.is_cluster)
        tasks = (
            MakePieces(work.source, batch, sink, fence, sync=runner.is_cluster)
            for batch in runner.batches(work.source, pieces, lambda piece: piece.size)
        )

        def evict(synced: list[Receipt]) -> None:
            if isinstance(self.output, LocalFolder) and not runner.is_cluster:
                self.output.evict(slot for each in synced for slot in draft.slots(each.piece))

        # Receipts must be true of the recorded stamps: a file that is swapped may be swapped back.
        with Journal(self.output, record.folder, self._refuse_changed_source, evict) as journal:

            def collect(made: Made) -> None:
                receipts.update((receipt.piece, receipt) for receipt in made.receipts)
                journal.add(made.receipts, made.unsynced, made.source_files)
                meter.advance(sum(receipt.source_bytes for receipt in made.receipts))

            runner.run(tasks, collect)

    def _refuse_changed_source(self, names: Iterable[str]) -> None:
        Workspace(self.runner, self.work.source, self.work.source_files, _CURE).check(names)


def run_early(
    stages: Sequence[Stage], checkpoint: Checkpoint, runner: Runner, output: Folder | None
) -> None:
    """Runs stages that the plan waits for. The job in `output` takes up what they leave there."""
    source, files = checkpoint.source.folder, checkpoint.weight_files
    if output is None:
        for stage in stages:
            stage.run(Workspace(runner, source, files))
        return
    refuse_overlap(output, source, files, whole=checkpoint.source.only_file is None)
    with locked(output) as fence:
        for stage in stages:
            subfolder = f"{EARLY}/{stage.name}"
            stage.run(KeptWorkspace(runner, source, files, fence=fence, subfolder=subfolder))


def holds_finished_work(output: Folder) -> bool:
    """Whether a job that stopped has pieces, or a stage's results, for the next run to take up."""
    if any(output.list(f"{EARLY}/{stage}") for stage in output.list(EARLY)):
        return True
    if not isinstance(record := read_earlier(output), JobRecord):
        return False
    stages = (name for name, entry in output.list(record.folder).items() if entry.is_folder)
    return bool(read_journal(output, record.folder)) or any(
        output.list(f"{record.folder}/{stage}") for stage in stages
    )


@contextmanager
def undone_if_refused(output: Folder) -> Iterator[None]:
    """Removes what `run_early` left, unless an unfinished job or another run may use it."""
    is_new = isinstance(output, LocalFolder) and output.stat("") is None
    try:
        yield
    except InputError:
        if output.list(EARLY) and not output.stat(RECORD):
            with suppress(InputError), locked(output):
                output.remove_tree(EARLY)
            if is_new:
                output.remove_if_empty("")
        raise
