"""`export`: from a zarr store to the runtime's files."""

import time
from typing import TYPE_CHECKING

from streamq.api.job_result import job_result
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location, output_at
from streamq.engine.export import Export
from streamq.engine.job import Job
from streamq.engine.runners.resources import Resources
from streamq.engine.stores.finished import new_store, open_finished, writable_folder
from streamq.errors import explained_os_errors
from streamq.results import (
    JobResult,
    Progress,
)

if TYPE_CHECKING:
    from distributed import Client


def export(
    store: Location,
    output: Location,
    *,
    restart: bool = False,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    scheduler_file: Location | None = None,
    client: "Client | None" = None,
    progress: Progress | None = None,
) -> JobResult:
    """Write the runtime's own files from a zarr store, with no requantizing."""
    started = time.monotonic()
    resources = Resources(memory, workers, scheduler, scheduler_file, client, progress)
    origin, folder = output_at(store), writable_folder(output)
    with explained_os_errors(folder.locate()):
        finished = open_finished(origin)
        work = Export(finished)
        needs = finished.memory_needs(
            not all(isinstance(each, LocalFolder) for each in (origin, folder))
        )
        with resources.runner(needs) as runner:
            outcome = Job(work, new_store(folder, work), runner, restart).run()
    return job_result(folder, work.layout, outcome, started, [], [])
