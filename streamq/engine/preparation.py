"""The stages before encoding. They make the side inputs that pieces refer to, and each resumes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from streamq.containers.folder import Folder
from streamq.engine.conversion import Conversion
from streamq.engine.importance import estimate
from streamq.engine.peaks import measure_peaks
from streamq.engine.runners.runner import Runner
from streamq.engine.state.job_record import WORK, JobRecord
from streamq.engine.state.journal import Journal, read_journal
from streamq.engine.state.lock import Fence
from streamq.engine.state.receipt import Receipts
from streamq.errors import InputError, StreamqError
from streamq.models.weights import Model

if TYPE_CHECKING:
    from streamq.engine.tuned_parts import TunedParts
    from streamq.engine.tuned_stage import Tuner


@dataclass(frozen=True)
class Preparation:
    work: Conversion
    output: Folder
    record: JobRecord
    runner: Runner
    fence: Fence
    refuse_changed_source: Callable[[Iterable[str]], None]

    def run(self, receipts: Receipts, tuner: "Tuner | None") -> "TunedParts | None":
        """Drops the `receipts` of pieces that were made from another result of tuning."""
        work = self.work
        if work.plan.scale_groups:
            self._measure_peaks()
        if model := work.plan.importance.estimated_from:
            self._estimate(model, has_pieces=bool(receipts))
        if not work.plan.tuned:
            return None
        from streamq.engine.tuned_stage import tune  # Other jobs start sooner without it.

        assert tuner
        folder = self.record.tuning_folder
        tuned = tune(work, tuner, folder, self.runner, self.fence, self.refuse_changed_source)
        tuned.drop_other_results(receipts)
        return tuned

    def _measure_peaks(self) -> None:
        folder = self.record.peaks_folder
        receipts = read_journal(self.output, folder)
        with Journal(self.output, folder, self.refuse_changed_source) as journal:
            peaks = measure_peaks(
                self.work,
                receipts,
                self.runner,
                self.fence,
                lambda made: journal.add(made.receipts, (), made.source_files),
            )
        self.work.take_peaks(peaks)

    def _estimate(self, model: Model, has_pieces: bool) -> None:
        """Every weight bears on it, so it is made again if any file may have changed."""
        record, output = self.record, self.output
        subfolder = f"{record.folder}/estimate"
        if not all(record.stamps.values()):  # Nothing would show that its files are stale.
            output.remove_tree(subfolder)

        def check() -> None:
            self.fence.check()
            try:
                self.refuse_changed_source(record.stamps)
            except StreamqError:
                output.remove_tree(subfolder)  # The file may be swapped back.
                raise

        # A budget may have made it already, for measuring.
        found = self.work.estimate or estimate(model, self.runner, output, subfolder, check)
        check()
        used = f"{record.folder}/estimate-used"
        if not has_pieces:
            output.replace(used, found.checksum.encode(), WORK)
            output.sync([used])
        elif output.read_whole(used) != found.checksum.encode():
            raise InputError(
                f"{output.locate()} holds an unfinished job whose importance was estimated from "
                "other weights than the source has now. Undo the change, choose another output, "
                "or add --restart to replace that job."
            )
        self.work.estimate = found
