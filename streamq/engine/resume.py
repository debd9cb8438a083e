"""Decides which of an interrupted job's receipts can be trusted."""

from streamq.engine.conversion import changed_tensor
from streamq.engine.makers import Slot
from streamq.engine.runners.runner import Runner
from streamq.engine.state.job_record import JobRecord
from streamq.engine.state.receipt import Receipt, Receipts
from streamq.engine.stores.store import Draft, Store
from streamq.engine.tasks import consecutive
from streamq.engine.work import Work


def source_changes(work: Work, record: JobRecord, receipts: Receipts, runner: Runner) -> list[str]:
    """A file that was moved, copied or touched is held against the checksums of what was read.

    Receipts that fit no piece of this work are dropped first.
    """
    for number in [number for number in receipts if not _fits(work, receipts[number])]:
        del receipts[number]
    suspects = {
        name
        for name, entry in work.source_files.items()
        if not entry.stamp or entry.stamp != record.stamps.get(name)
    }
    if not suspects:
        return []
    numbers = [
        number
        for number in work.reading_order()
        if number in receipts and any(span.file in suspects for span in work.recipe_for(number)[0])
    ]
    changed: set[str] = set()

    def compare(number: int, found: tuple[str | None, ...]) -> None:
        if found != receipts[number].read:
            changed.add(work.recipe_for(number)[1].name)

    stage = runner.meter("checking the source", sum(receipts[n].source_bytes for n in numbers))
    runner.hash_pieces(stage, work.source, ((n, work.recipe_for(n)[0]) for n in numbers), compare)
    return [changed_tensor(name) for name in sorted(changed)]


def _fits(work: Work, receipt: Receipt) -> bool:
    if receipt.piece >= work.layout.piece_count:
        return False
    return len(receipt.read) == len(work.recipe_for(receipt.piece)[0])


def drop_lost_pieces(store: Store, draft: Draft, receipts: Receipts, runner: Runner) -> None:
    """Keep only receipts whose bytes are there: a disk may lose what it claimed to have synced."""

    def places(number: int) -> tuple[Slot, ...]:
        staged, slots = receipts[number].staged, draft.slots(number)
        return consecutive(staged, slots) if staged else slots

    def compare(number: int, found: tuple[str | None, ...]) -> None:
        if found != receipts[number].wrote:
            del receipts[number]

    total = sum(slot.size for number in receipts for slot in draft.slots(number))
    stage = runner.meter("checking earlier work", total)
    pieces = ((number, places(number)) for number in sorted(receipts))
    runner.hash_pieces(stage, store.folder, pieces, compare, store.has_file_per_part)
