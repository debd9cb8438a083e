"""Writes several jobs from one read, and under --disk sends their files off as they get whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamq import notices
from streamq.engine.disk import bookkeeping_bytes
from streamq.engine.runners.runner import Runner
from streamq.engine.shared_reads import Places, places_of, write_together
from streamq.engine.writing import Writing
from streamq.errors import InputError
from streamq.releases.folder import Entry, ReleaseFolder
from streamq.releases.rounds import Extent, passes
from streamq.releases.uploads import Uploads
from streamq.sizes import MiB, format_size

_File = tuple[int, int]  # The number of a job, and that of one of its weight files.
FOR_PAGES = MiB // 4  # For each output.


@dataclass(frozen=True)
class Disk:
    release: ReleaseFolder
    uploads: Uploads
    size: int


def write_all(
    jobs: Sequence[Writing], entries: Sequence[Entry], runner: Runner, disk: Disk | None
) -> None:
    """It leaves the jobs ready to finish."""
    if not jobs:
        return
    lacking = ([n for n in job.work.reading_order() if n not in job.receipts] for job in jobs)
    places = places_of([job.work for job in jobs], lacking)
    done = sum(receipt.source_bytes for job in jobs for receipt in job.receipts.values())
    meter = runner.meter("writing", sum(job.work.source_bytes for job in jobs), done)
    if not disk:
        for job in jobs:
            job.open_files(job.files, meter)
        write_together(jobs, places, runner, meter)
        return
    files = _extents(jobs, places, 1 + runner.is_cluster)
    planned = passes(files, _room(jobs, files, disk))
    if (
        count := sum(any(files[f].last >= 0 for r in each for f in r.opens) for each in planned)
    ) > 1:
        notices.tell(f"To keep within --disk, this takes {count} passes over parts of the source.")
    is_open = np.zeros(len(places), bool)
    for step in (step for each in planned for step in each):
        for number, file in step.opens:
            jobs[number].open_files([jobs[number].work.weight_files[file].name], meter)
            is_open |= (places["job"] == number) & (places["file"] == file)
        due = is_open & (places["position"] < step.stop)
        write_together(jobs, places[due], runner, meter)
        is_open &= ~due
        _send(jobs, entries, step.closes, disk)


def _extents(jobs: Sequence[Writing], places: Places, copies: int) -> dict[_File, Extent]:
    """A cluster has a file's parts on disk twice."""
    found: dict[_File, Extent] = {}
    for number, job in enumerate(jobs):
        own = places[places["job"] == number]
        for index, file in enumerate(job.work.weight_files):
            if file.name not in job.absent:
                at = own["position"][own["file"] == index]
                # A file that lacks nothing from the source is dealt with before that is read.
                first, last = (int(at[0]), int(at[-1])) if at.size else [-2 - len(found)] * 2
                found[number, index] = Extent(
                    first, last, copies * file.size, job.has_begun(file.name)
                )
    return found


def _room(jobs: Sequence[Writing], files: dict[_File, Extent], disk: Disk) -> int:
    """For weight files, beside all else that the folder holds and will hold."""
    begun = sum(job.bytes_on_disk() for job in jobs)
    others = disk.release.folder.used_bytes() - begun
    for work in (job.work for job in jobs):
        weights = sum(file.size for file in work.weight_files if file.name not in work.staying)
        others += work.output_bytes - weights + bookkeeping_bytes(work) + FOR_PAGES
    largest = max((file.size for file in files.values() if not file.is_begun), default=0)
    if others + largest > disk.size:
        raise too_small(disk.release, disk.size, others, largest)
    return disk.size - others


def too_small(release: ReleaseFolder, size: int, others: int, largest: int) -> InputError:
    return InputError(
        f"{release.folder.locate()} cannot keep within {format_size(size)}: its largest weight "
        f"file takes {format_size(largest)}, and what must stay beside it {format_size(others)}. "
        f"Give --disk {-(-(others + largest) // MiB)}MiB or more, or a smaller --shard-size."
    )


def _send(
    jobs: Sequence[Writing], entries: Sequence[Entry], files: list[_File], disk: Disk
) -> None:
    names = {
        job: [jobs[job].work.weight_files[index].name for own, index in files if own == job]
        for job, _ in files
    }
    whole = {}
    for job, own in names.items():
        sums = jobs[job].whole_files()
        for name, path in jobs[job].close_files(own).items():
            whole[disk.release.path_of(entries[job], name)] = path, sums[name]
    disk.uploads.stage(whole)
    for job, own in names.items():
        jobs[job].remove_files(own)
