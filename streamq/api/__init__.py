"""The public functions, and the only wiring. docs/api.md is their manual."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from streamq.containers.folder import Folder
from streamq.containers.gguf_output import GgufOutput
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location, is_url, output_at
from streamq.engine.audit.inspection import inspect_output, inspect_source
from streamq.engine.audit.status import job_status
from streamq.engine.audit.verification import Verifier
from streamq.engine.conversion import Conversion
from streamq.engine.export import Export
from streamq.engine.job import Job, Outcome, disk_needed
from streamq.engine.lazy_arrays import output_arrays, source_arrays
from streamq.engine.runners.resources import Resources
from streamq.engine.stores.finished import Finished, ReplacedError, is_output, open_finished
from streamq.engine.stores.new_store import new_store, writable_folder
from streamq.errors import InputError, explained_os_errors
from streamq.models.checkpoint import Checkpoint, read_as_stored, read_checkpoint
from streamq.models.source import Source, download, find_source
from streamq.planning import summary
from streamq.planning.folding import fold_decisions
from streamq.planning.layout import Layout
from streamq.planning.order import Order, order_from, repeated_order
from streamq.planning.plan import Plan, make_plan
from streamq.planning.remarks import folding_warnings, source_notes
from streamq.planning.settings import Settings
from streamq.recipes.dialects import native
from streamq.recipes.presets import PRESETS
from streamq.results import (
    Inspection,
    JobResult,
    PlanSummary,
    Presets,
    Progress,
    RecipeText,
    Status,
    Verification,
)

if TYPE_CHECKING:
    from dask.array import Array
    from distributed import Client


def quantize(
    source: Location,
    output: Location,
    *,
    to: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    method: str | None = None,
    shard_size: int | str | None = None,
    recipe: Location | Sequence[Location] = (),
    rule: str | Sequence[str] = (),
    family: Location | None = None,
    emit: str | Sequence[str] = (),
    imatrix: Location | None = None,
    tensor_type: str | Sequence[str] = (),
    tensor_type_file: Location | Sequence[Location] = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    pure: bool = False,
    pre_tokenizer: str | None = None,
    revision: str | None = None,
    strict: bool = False,
    restart: bool = False,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    scheduler_file: Location | None = None,
    client: "Client | None" = None,
    progress: Progress | None = None,
) -> JobResult:
    """Quantize `source` into `output`, continuing an interrupted job if there is one."""
    started = time.monotonic()
    order = order_from(locals())
    resources = Resources(memory, workers, scheduler, scheduler_file, client, progress)
    folder = writable_folder(output)
    with explained_os_errors(folder.locate()):
        planned = _plan(source, revision, order, strict)
        checkpoint = planned.model.checkpoint
        needs_download = checkpoint.source.needs_download
        needs = planned.memory_needs(
            _is_remote(folder) or (_is_remote(checkpoint.source.folder) and not needs_download)
        )
        with resources.runner(needs) as runner:
            if needs_download:  # Only now, when all that can be refused from headers has been.
                Job(work := Conversion(planned), new_store(folder, work), runner, restart).survey()
                local = download(checkpoint.source, revision, checkpoint.needed_files)
                planned = make_plan(read_checkpoint(local), order.settings, strict, order.imatrix)
            work = Conversion(planned)
            outcome = Job(work, new_store(folder, work), runner, restart).run()
    return _result(
        folder, work.layout, outcome, started, summary.warnings(planned), source_notes(planned)
    )


def dequantize(
    source: Location,
    output: Location,
    *,
    shard_size: int | str | None = None,
    family: Location | None = None,
    revision: str | None = None,
    restart: bool = False,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    scheduler_file: Location | None = None,
    client: "Client | None" = None,
    progress: Progress | None = None,
) -> JobResult:
    """Decode a quantized `source` into BF16 safetensors that transformers loads."""
    return quantize(
        source,
        output,
        to="bf16",
        bits=16,
        shard_size=shard_size,
        family=family,
        revision=revision,
        restart=restart,
        memory=memory,
        workers=workers,
        scheduler=scheduler,
        scheduler_file=scheduler_file,
        client=client,
        progress=progress,
    )


def plan(
    source: Location,
    output: Location | None = None,
    *,
    to: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    method: str | None = None,
    shard_size: int | str | None = None,
    recipe: Location | Sequence[Location] = (),
    rule: str | Sequence[str] = (),
    family: Location | None = None,
    emit: str | Sequence[str] = (),
    imatrix: Location | None = None,
    tensor_type: str | Sequence[str] = (),
    tensor_type_file: Location | Sequence[Location] = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    pure: bool = False,
    pre_tokenizer: str | None = None,
    revision: str | None = None,
    strict: bool = False,
    explain: str | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    scheduler_file: Location | None = None,
    client: "Client | None" = None,
) -> PlanSummary:
    """What `quantize` would do, from headers alone. No output or cluster is touched."""
    order = order_from(locals())
    resources = Resources(memory, workers, scheduler, scheduler_file, client)
    folder = LocalFolder(os.devnull) if output is None else writable_folder(output)
    with explained_os_errors(os.fspath(source)):
        planned = _plan(source, revision, order, strict)
        work, origin = Conversion(planned), planned.model.checkpoint.source
        disk = disk_needed(work, new_store(folder, work), resources.is_cluster)
    remote = _is_remote(folder) or (_is_remote(origin.folder) and not origin.needs_download)
    budget = resources.budget(planned.memory_needs(remote))
    found = summary.summarize(planned, disk, budget.peak, budget.cap, budget.workers, explain)
    return replace(found, files=list(map(folder.shown, found.files)))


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
    """Rehash an output. With `source`, also decode and compare, and if asked, repair."""
    if source is None and (repair or revision or imatrix):
        raise InputError(
            "--repair, --revision and --imatrix need --source, the model that was quantized."
        )

    def plan_source(settings: Settings, made_from: str | None) -> Plan:
        assert source is not None
        order = repeated_order(settings, imatrix, encodes=repair)
        return _plan(source, revision, order, strict=False, default_revision=made_from)

    folder = output_at(output)
    resources = Resources(memory, workers, progress=progress)
    verifier = Verifier(folder, None if source is None else plan_source, resources)
    with explained_os_errors(folder.locate()):
        return verifier.verify_and_repair() if repair else verifier.verify()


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
        needs = finished.memory_needs(_is_remote(origin) or _is_remote(folder))
        with resources.runner(needs) as runner:
            outcome = Job(work, new_store(folder, work), runner, restart).run()
    return _result(folder, work.layout, outcome, started, [], [])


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


def recipe(source: Location, *, revision: str | None, strict: bool, **options: Any) -> RecipeText:
    """What the options of `quantize` come to for this source, as a short recipe to edit."""
    with explained_os_errors(os.fspath(source)):
        planned = _plan(source, revision, order_from({"source": source, **options}), strict)
    folded = fold_decisions(planned.decisions, planned.settings.to)
    return RecipeText(native.write(folded), summary.warnings(planned) + folding_warnings(planned))


def presets() -> Presets:
    return Presets(PRESETS)


def status(output: Location) -> Status:
    folder = output_at(output)
    with explained_os_errors(folder.locate()):
        return job_status(folder)


def _plan(
    source: Location,
    revision: str | None,
    order: Order,
    strict: bool,
    default_revision: str | None = None,
) -> Plan:
    order.settings.check()
    checkpoint = read_checkpoint(find_source(source, revision, default_revision))
    return make_plan(checkpoint, order.settings, strict, order.imatrix)


def _output_or_source(
    path: Location, revision: str | None, read: Callable[[Source], Checkpoint]
) -> Finished | Checkpoint:
    if (
        revision is None
        and not is_url(path)
        and isinstance(file := output_at(path), GgufOutput)
        and is_output(file)
    ):
        with suppress(ReplacedError):
            return open_finished(file)
    source = find_source(path, revision)
    if not source.only_file and is_output(source.folder):
        return open_finished(source.folder)
    return read(source)


def _is_remote(folder: Folder) -> bool:
    return not isinstance(folder, LocalFolder)


def _result(
    folder: Folder,
    layout: Layout,
    outcome: Outcome,
    started: float,
    warnings: list[str],
    notes: list[str],
) -> JobResult:
    manifest = outcome.manifest
    totals = summary.totals(layout)
    return JobResult(
        output=folder.locate(manifest.files[0].name if isinstance(folder, GgufOutput) else ""),
        fingerprint=manifest.fingerprint,
        already_finished=outcome.already_finished,
        pieces=layout.piece_count,
        pieces_resumed=outcome.pieces_resumed,
        output_bytes=manifest.output_bytes,
        bits_per_weight=totals.bits_per_weight,
        quantized_share=totals.quantized_share,
        relative_error=manifest.error.relative,
        seconds=time.monotonic() - started,
        warnings=warnings,
        notes=notes,
    )
