"""The functions that convert a model, and the dry run."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from streamq.api.job_result import job_result
from streamq.api.planner import Planner
from streamq.api.tuning import equip
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location
from streamq.engine.conversion import Conversion
from streamq.engine.disk import disk_needed
from streamq.engine.job import Job
from streamq.engine.runners.resources import Resources
from streamq.engine.stores.finished import new_store, writable_folder
from streamq.errors import explained_os_errors
from streamq.planning import summary
from streamq.planning.remarks import source_notes
from streamq.results import (
    JobResult,
    PlanSummary,
    Progress,
)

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
    replace_non_finite: bool = False,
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
    resources = Resources(memory, workers, scheduler, scheduler_file, client, progress)
    planner, folder = Planner(locals(), resources), writable_folder(output)
    with explained_os_errors(folder.locate()):
        chosen = planner.for_job(folder, restart)
        planned, needs = chosen.plan, chosen.memory_needs(folder)
        equipped = equip(planned, resources, needs, folder)
        with equipped.resources.runner(equipped.needs) as runner:
            if planned.model.checkpoint.source.needs_download:
                # Only now, when all that can be refused from headers has been.
                Job(work := Conversion(planned), new_store(folder, work), runner, restart).survey()
                planned = planner.downloaded(chosen)
                equipped = equip(planned, resources, needs, folder)
            work = Conversion(planned)
            work.estimate = chosen.estimate
            outcome = Job(work, new_store(folder, work), runner, restart, equipped.tuner).run()
    notes = [*chosen.notes, *source_notes(planned)]
    warnings = [*summary.warnings(planned), *equipped.warnings]
    return job_result(folder, work.layout, outcome, started, warnings, notes)


def dequantize(
    source: Location,
    output: Location,
    *,
    shard_size: int | str | None = None,
    family: Location | None = None,
    replace_non_finite: bool = False,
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
        replace_non_finite=replace_non_finite,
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
    replace_non_finite: bool = False,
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
    resources = Resources(memory, workers, scheduler, scheduler_file, client, progress)
    planner = Planner(locals(), resources)
    folder = LocalFolder(os.devnull) if output is None else writable_folder(output)
    with explained_os_errors(os.fspath(source)):
        chosen = planner.for_dry_run(folder, is_named=output is not None)
        planned = chosen.plan
        work = Conversion(planned)
        disk = disk_needed(work, new_store(folder, work), resources.is_cluster)
    equipped = equip(planned, resources, chosen.memory_needs(folder), folder)
    budget = equipped.resources.budget(equipped.needs)
    found = summary.summarize(planned, disk, budget.peak, budget.cap, budget.workers, explain)
    files = list(map(folder.shown, found.files))
    notes, warnings = [*chosen.notes, *found.notes], [*found.warnings, *equipped.warnings]
    return replace(found, files=files, notes=notes, warnings=warnings)
