"""A job: check, lock, resume or begin, run the stages, and then write.

It may be killed between any two lines. The record is written before anything that it owns, and
removing it is the one step that finishes the job.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from streamq import notices
from streamq.checkpoints.checkpoint import Checkpoint
from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.engine.disk import refuse_small_disk
from streamq.engine.ownership import (
    refuse_foreign_files,
    refuse_overlap,
    remove_owned,
)
from streamq.engine.resume import (
    Earlier,
    is_deleted,
    owned_by,
    read_earlier,
    source_changes,
)
from streamq.engine.runners.runner import Runner
from streamq.engine.stage import KeptWorkspace, Stage, Workspace
from streamq.engine.state import job_record
from streamq.engine.state.job_record import (
    EARLY,
    RECORD,
    UPDATE,
    WORK,
    JobRecord,
    Owned,
    write_record,
)
from streamq.engine.state.journal import read_journal
from streamq.engine.state.lock import Fence, locked, remove_job_folders
from streamq.engine.state.receipt import Receipts
from streamq.engine.stores.finished import Finished
from streamq.engine.stores.store import Store
from streamq.engine.work import Work, identity_changes
from streamq.engine.writing import CURE, Elsewhere, Outcome, Writing
from streamq.errors import InputError, StreamqError, bulleted


class Job:
    def __init__(
        self,
        work: Work,
        store: Store,
        runner: Runner,
        restart: bool,
        elsewhere: Elsewhere | None = None,
        follows_source: bool = False,
    ) -> None:
        """With `elsewhere`, the caller takes finished files away, and answers for the disk.

        One that `follows_source` starts again, in place of refusing a source that has changed.
        """
        self._follows_source = follows_source
        self.work, self.store, self.runner, self.restart = work, store, runner, restart
        self.output, self._elsewhere = store.folder, elsewhere
        self.identity = {**work.identity, "the kind of output": store.kind}
        self.stamps = {name: entry.stamp for name, entry in work.source_files.items()}

    def run(self) -> Outcome:
        with self.opened(interleaves=True) as found:
            return found if isinstance(found, Outcome) else found.run()

    @contextmanager
    def opened(self, interleaves: bool = False) -> Iterator[Writing | Outcome]:
        """Locked, and with its stages run, or the outcome if there is nothing to do.

        If it `interleaves`, the last stage may leave its steps to `Writing.run`.
        """
        work = self.work
        refuse_overlap(self.output, work.source, work.source_files, work.source_is_whole_folder)
        # A refusal, or a job with nothing to do, leaves the output as it is: look before locking.
        earlier = self.survey()
        if isinstance(earlier, Finished) and not self.restart and not self.output.list(WORK):
            self.output.remove_if_empty(WORK)
            yield self._confirm(earlier)
            return
        del earlier
        with locked(self.output) as fence:
            yield self._open_locked(fence, interleaves)
            self.output.remove_tree(EARLY)

    def _open_locked(self, fence: Fence, interleaves: bool) -> Writing | Outcome:
        earlier = self.survey()
        if isinstance(earlier, Finished) and not self.restart:
            return self._confirm(earlier)
        self.runner.admit(self.work.source, self.work.source_files, fence)
        resumed = (
            self._resume(earlier) if isinstance(earlier, JobRecord) and not self.restart else None
        )
        record, receipts = resumed or (self._begin(earlier), Receipts())
        del earlier
        record = self._clear(record)
        steps = None
        for stage in self.work.stages:
            workspace = self._workspace(stage, record, receipts, fence)
            if interleaves and stage is self.work.stages[-1]:
                steps = stage.begin(workspace)
            else:
                stage.run(workspace)
            for receipt in list(filter(stage.outdates, receipts.values())):
                del receipts[receipt.piece]
        self.work.refuse_unmeasured()
        return Writing(
            self.work, self.store, self.runner, record, receipts, fence, self._elsewhere, steps
        )

    def survey(self) -> Earlier:
        """What the output holds now. Refuses if the job could not go on from there."""
        earlier = read_earlier(self.output)
        if isinstance(earlier, Finished):
            self.restart |= is_deleted(self.output, earlier.manifest)
            if not self.restart:
                return earlier
        refuse_foreign_files(self.output, owned_by(earlier), self.store.owned(), bool(earlier))
        if isinstance(earlier, JobRecord) and not self.restart:
            self._refuse_changes(identity_changes(earlier.identity, self.identity), "unfinished")
        if not self._elsewhere:
            refuse_small_disk(self.work, self.store, self.runner.is_cluster)
        return earlier

    def _refuse_changes(self, changes: list[str], state: str) -> None:
        is_of_source = all(each.startswith(("the source's", "the output's")) for each in changes)
        if changes and is_of_source and self._follows_source and state == "unfinished":
            notices.tell(f"{self.output.locate()} is unfinished, and starts again: {changes[0]}.")
            self.restart = True
        elif changes:
            can_update = state == "finished" and not self.store.has_file_per_part
            raise another_job(self.output, state, changes, can_update)

    def _confirm(self, finished: Finished) -> Outcome:
        self._refuse_changes(self.work.changes_since(finished.manifest, self.runner), "finished")
        evident = finished.evident_problems()
        if problems := [f"{self.output.shown(name)}: {why}" for name, why in evident.items()]:
            raise StreamqError(
                f"{self.output.locate()} was finished, but has changed since:{bulleted(problems)}"
                "Mend it with `streamq verify OUT --source SRC --repair`, or add --restart."
            )
        return Outcome(finished.manifest, self.work.layout.piece_count, already_finished=True)

    def _resume(self, record: JobRecord) -> tuple[JobRecord, Receipts] | None:
        receipts = read_journal(self.output, record.folder)
        prepared = (f"{record.folder}/{stage.name}" for stage in self.work.stages)
        for each in (receipts, *(read_journal(self.output, folder) for folder in prepared)):
            self._refuse_changes(source_changes(self.work, record, each, self.runner), "unfinished")
            if self.restart:
                return None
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
        if isinstance(self.output, LocalFolder):
            self.output.remove_tree(UPDATE)
        if record.cleared:
            return record
        remove_owned(self.output, record.inherited)
        # The old job's late tasks may still add chunks, but no other file.
        inherited = Owned(arrays=(record.inherited - record.owned).arrays)
        return write_record(self.output, replace(record, inherited=inherited, cleared=True))

    def _workspace(
        self, stage: Stage, record: JobRecord, receipts: Receipts, fence: Fence
    ) -> KeptWorkspace:
        own, early = f"{record.folder}/{stage.name}", f"{EARLY}/{stage.name}"
        return KeptWorkspace(
            self.runner,
            self.work.source,
            self.work.source_files,
            CURE,
            fence=fence,
            subfolder=early if self.output.list(early) else own,
            pin_file=f"{own}-used",
            receipts=receipts,
            job_folder=record.folder,
        )


def another_job(output: Folder, state: str, changes: list[str], can_update: bool) -> InputError:
    return InputError(
        f"{output.locate()} holds another job, {state}:{bulleted(changes, 5)}"
        "Undo the change, choose another output, or add --restart to replace that job."
        + " If only the source has changed, --update redoes just what that touches."
        * can_update
    )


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
        runner.admit(source, files, fence)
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
