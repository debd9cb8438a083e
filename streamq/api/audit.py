"""The functions that look at what exists."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from streamq.api.planner import conversion_of, imatrix_again, plan_again
from streamq.checkpoints.checkpoint import Checkpoint, read_as_stored, read_checkpoint
from streamq.checkpoints.source import Source, find_source
from streamq.containers.folder import Folder
from streamq.containers.locations import Location, is_url, output_at
from streamq.engine.audit.comparison import plan_behind, source_behind
from streamq.engine.audit.inspection import inspect_output, inspect_source, job_status
from streamq.engine.audit.verification import Verifier
from streamq.engine.conversion import Conversion
from streamq.engine.lazy_arrays import output_arrays, source_arrays
from streamq.engine.runners.resources import Resources
from streamq.engine.state.manifest import Manifest
from streamq.engine.stores.finished import Finished, ReplacedError, is_output, open_finished
from streamq.errors import InputError, explained_os_errors
from streamq.planning.settings import Settings
from streamq.releases.audit import release_status, verify_release
from streamq.releases.folder import is_release, open_release
from streamq.results import (
    Inspection,
    Progress,
    Status,
    Verification,
)

if TYPE_CHECKING:
    from dask.array import Array


def verify(
    output: Location,
    *,
    source: Location | None = None,
    revision: str | None = None,
    repair: bool = False,
    imatrix: Location | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Rehash an output or a release. With `source`, also compare, and if asked, repair."""
    if source is None and (repair or revision or imatrix):
        raise InputError(
            "--repair, --revision and --imatrix need --source, the model that was quantized."
        )

    def work_from(settings: Settings, manifest: Manifest | None) -> Conversion:
        assert source is not None
        importance = imatrix_again(settings, imatrix, encodes=repair)
        settings.check()
        commit = manifest.hub.commit if manifest and manifest.hub else None
        checkpoint = read_checkpoint(find_source(source, revision, commit))
        checkpoint = source_behind(manifest, checkpoint) if manifest else checkpoint
        plan = plan_again(checkpoint, settings, manifest, importance)
        return conversion_of(plan_behind(manifest, plan) if manifest else plan)

    def of_output(folder: Folder, skipped: Collection[str] = ()) -> Verification:
        verifier = Verifier(folder, None if source is None else work_from, resources, skipped)
        return verifier.verify_and_repair() if repair else verifier.verify()

    folder = output_at(output)
    resources = Resources(memory, workers, progress=progress)
    with explained_os_errors(folder.locate()):
        return (
            verify_release(open_release(folder), of_output)
            if is_release(folder)
            else of_output(folder)
        )


def open(path: Location, *, revision: str | None = None) -> Mapping[str, "Array"]:
    """Any source or output as lazy, decoded dask arrays, by tensor name."""
    with explained_os_errors(os.fspath(path)):
        found = _output_or_source(path, revision, read_checkpoint)
    if isinstance(found, Finished):
        return output_arrays(found)
    return source_arrays(found)


def inspect(path: Location, *, revision: str | None = None) -> Inspection:
    with explained_os_errors(os.fspath(path)):
        found = _output_or_source(path, revision, read_as_stored)
    return inspect_output(found) if isinstance(found, Finished) else inspect_source(found)


def status(output: Location) -> Status:
    folder = output_at(output)
    with explained_os_errors(folder.locate()):
        return release_status(open_release(folder)) if is_release(folder) else job_status(folder)


def _output_or_source(
    path: Location, revision: str | None, read: Callable[[Source], Checkpoint]
) -> Finished | Checkpoint:
    if (
        revision is None
        and not is_url(path)
        and (file := output_at(path)).is_named_as_file
        and is_output(file)
    ):
        with suppress(ReplacedError):
            return open_finished(file)
    source = find_source(path, revision)
    if not source.only_file and is_output(source.folder):
        return open_finished(source.folder)
    return read(source)
