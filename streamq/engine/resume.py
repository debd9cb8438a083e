"""What an output holds from an earlier job, and which of that job's receipts can be trusted."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from streamq.containers.folder import Folder, is_safe_name
from streamq.containers.gguf_output import MMPROJ
from streamq.containers.limits import JSON_ERRORS
from streamq.engine.conversion import changed_tensor
from streamq.engine.makers import Slot
from streamq.engine.runners.runner import Runner
from streamq.engine.state import job_record
from streamq.engine.state.job_record import JobRecord, Owned
from streamq.engine.state.manifest import (
    MANIFEST,
    Headline,
    decode_headline,
    read_manifest,
)
from streamq.engine.state.receipt import Receipt, Receipts
from streamq.engine.stores.finished import Finished, with_manifest
from streamq.engine.stores.store import Draft, Store
from streamq.engine.tasks import consecutive
from streamq.engine.work import Work
from streamq.errors import StreamqError

Earlier = JobRecord | Finished | None


def read_earlier(output: Folder) -> Earlier:
    if record := job_record.read_record(output):
        return record
    manifest = read_manifest(output)
    return with_manifest(output, manifest).refuse_replaced() if manifest else None


def earlier_identity(output: Folder) -> dict[str, str]:
    """It skips a manifest's long lists. What is wrong there is for the job to report."""
    with suppress(StreamqError, *JSON_ERRORS):
        if record := job_record.read_record(output):
            return record.identity
        if data := output.read_whole(MANIFEST):
            headline = decode_headline(data)
            return {} if is_deleted(output, headline) else headline.identity
    return {}


def is_deleted(output: Folder, manifest: Headline) -> bool:
    """Deleting a GGUF file is how people start again."""
    names = (file.name for file in manifest.files if file.header_size and is_safe_name(file.name))
    return output.is_named_as_file and not any(output.stat(n) for n in names if n != MMPROJ)


def owned_by(earlier: Earlier) -> Owned:
    if isinstance(earlier, JobRecord):
        # Until they are published, the runtime's files lie in the work folder. One of the same
        # name outside it is someone else's.
        written = earlier.owned if earlier.publishing or earlier.owned.arrays else Owned()
        # What may still be loadable goes last, and so is removed first.
        return earlier.inherited + written if earlier.cleared else written + earlier.inherited
    return earlier.store.owned() if earlier else Owned()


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
    if receipt.piece in work.kept:
        return True
    return len(receipt.read) == len(work.recipe_for(receipt.piece)[0])


def drop_lost_pieces(
    store: Store, draft: Draft, receipts: Receipts, numbers: Iterable[int], runner: Runner
) -> None:
    """Keep only receipts whose bytes are there: a disk may lose what it claimed to have synced."""

    def places(number: int) -> tuple[Slot, ...]:
        staged, slots = receipts[number].staged, draft.slots(number)
        return consecutive(staged, slots) if staged else slots

    for number in find_lost_pieces(store, numbers, places, receipts, runner, "earlier work"):
        del receipts[number]


def find_lost_pieces(
    store: Store,
    numbers: Iterable[int],
    places: Callable[[int], tuple[Slot, ...]],
    receipts: Receipts,
    runner: Runner,
    label: str,
) -> list[int]:
    numbers, lost = sorted(numbers), []

    def compare(number: int, found: tuple[str | None, ...]) -> None:
        if found != receipts[number].wrote:
            lost.append(number)

    meter = runner.meter(f"checking {label}", sum(s.size for n in numbers for s in places(n)))
    pieces = ((number, places(number)) for number in numbers)
    runner.hash_pieces(meter, store.folder, pieces, compare, store.has_file_per_part)
    return lost
