"""The functions that run a job, and the dry run."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from streamq.api.budgets import plan_within
from streamq.api.tuning import equip, plan_with_text
from streamq.budget.fitting import Fitted
from streamq.budget.limits import limit_from
from streamq.containers.folder import Folder
from streamq.containers.gguf_output import GgufOutput
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location, output_at
from streamq.engine.conversion import Conversion
from streamq.engine.export import Export
from streamq.engine.job import Job, Outcome, disk_needed, earlier_method
from streamq.engine.runners.resources import Resources
from streamq.engine.stores.finished import open_finished
from streamq.engine.stores.new_store import new_store, writable_folder
from streamq.errors import explained_os_errors
from streamq.models.checkpoint import read_checkpoint
from streamq.models.source import download
from streamq.planning import summary
from streamq.planning.layout import Layout
from streamq.planning.memory import MemoryNeeds
from streamq.planning.order import Order, order_from
from streamq.planning.plan import make_plan
from streamq.planning.remarks import source_notes
from streamq.planning.settings import AUTO
from streamq.results import (
    JobResult,
    PlanSummary,
    Progress,
)
from streamq.sizes import MiB

if TYPE_CHECKING:
    from distributed import Client


def quantize(
    source: Location,
    output: Location,
    *,
    to: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    size: int | str | None = None,
    bpw: float | str | None = None,
    method: str | None = None,
    shard_size: int | str | None = None,
    recipe: Location | Sequence[Location] = (),
    rule: str | Sequence[str] = (),
    family: Location | None = None,
    emit: str | Sequence[str] = (),
    imatrix: Location | None = None,
    text: Location | None = None,
    iters: int | None = None,
    tokens: int | None = None,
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
    order, limit = order_from(locals()), limit_from(size, bpw, group_size)
    resources = Resources(memory, workers, scheduler, scheduler_file, client, progress)
    folder = writable_folder(output)
    with explained_os_errors(folder.locate()):
        earlier = None if restart else _method_to_keep(order, folder)
        order = order.continuing(earlier)
        fitted = plan_within(source, revision, order, strict, limit, resources, folder)
        if not (earlier or limit):
            order, fitted = _within_cap(order, fitted, strict, resources, folder)
        planned, checkpoint = fitted.plan, fitted.plan.model.checkpoint
        needs_download, needs = checkpoint.source.needs_download, _needs(fitted, folder)
        equipped = equip(planned, resources, needs, folder)
        with equipped.resources.runner(equipped.needs) as runner:
            if needs_download:  # Only now, when all that can be refused from headers has been.
                Job(work := Conversion(planned), new_store(folder, work), runner, restart).survey()
                local = download(checkpoint.source, revision, checkpoint.needed_files)
                planned = plan_with_text(read_checkpoint(local), order, strict)
                equipped = equip(planned, resources, needs, folder)
            work = Conversion(planned)
            outcome = Job(work, new_store(folder, work), runner, restart, equipped.tuner).run()
    notes = [*fitted.notes, *source_notes(planned)]
    return _result(folder, work.layout, outcome, started, summary.warnings(planned), notes)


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
    size: int | str | None = None,
    bpw: float | str | None = None,
    method: str | None = None,
    shard_size: int | str | None = None,
    recipe: Location | Sequence[Location] = (),
    rule: str | Sequence[str] = (),
    family: Location | None = None,
    emit: str | Sequence[str] = (),
    imatrix: Location | None = None,
    text: Location | None = None,
    iters: int | None = None,
    tokens: int | None = None,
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
    progress: Progress | None = None,
) -> PlanSummary:
    """What `quantize` would do. Only a budget reads weights; no output or cluster is touched."""
    order, limit = order_from(locals()), limit_from(size, bpw, group_size)
    resources = Resources(memory, workers, scheduler, scheduler_file, client, progress)
    folder = LocalFolder(os.devnull) if output is None else writable_folder(output)
    with explained_os_errors(os.fspath(source)):
        earlier = None if output is None else _method_to_keep(order, folder)
        order = order.continuing(earlier)
        fitted = plan_within(source, revision, order, strict, limit, resources)
        if not (earlier or limit):
            fitted = _within_cap(order, fitted, strict, resources, folder)[1]
        planned = fitted.plan
        work = Conversion(planned)
        disk = disk_needed(work, new_store(folder, work), resources.is_cluster)
    equipped = equip(planned, resources, _needs(fitted, folder), folder)
    budget = equipped.resources.budget(equipped.needs)
    found = summary.summarize(planned, disk, budget.peak, budget.cap, budget.workers, explain)
    files = list(map(folder.shown, found.files))
    return replace(found, files=files, notes=[*fitted.notes, *found.notes])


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


def _method_to_keep(order: Order, output: Folder) -> str | None:
    """A manifest may be large, so it is not read where the method is named."""
    return earlier_method(output) if order.settings.method == AUTO else None


def _within_cap(
    order: Order, fitted: Fitted, strict: bool, resources: Resources, output: Folder
) -> tuple[Order, Fitted]:
    """A cap that serves rtn must serve a command that names no method."""
    planned, needs = fitted.plan, _needs(fitted, output)
    is_default_search = order.settings.method == AUTO and planned.importance.estimated_from
    least = (needs.on_dask_worker() if resources.is_cluster else needs).peak(1)
    if not is_default_search or resources.memory is None or least <= resources.cap():
        return order, fitted
    order = order._replace(why_rtn=f"the search needs --memory {-(-least // MiB)}MiB")
    return order, Fitted(make_plan(planned.model.checkpoint, order, strict), [])


def _needs(fitted: Fitted, output: Folder) -> MemoryNeeds:
    source = fitted.plan.model.checkpoint.source
    is_streamed = _is_remote(source.folder) and not source.needs_download
    return fitted.memory_needs(_is_remote(output) or is_streamed)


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
        method=manifest.settings.method,
    )
