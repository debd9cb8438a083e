"""The functions that run a job, and those that say what a job would do."""

import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from streamq import notices
from streamq.api.planner import Planned, Planner
from streamq.api.shared_source import SharedSource
from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location, output_at
from streamq.engine.disk import disk_needed
from streamq.engine.job import Job, holds_finished_work, undone_if_refused
from streamq.engine.resume import is_deleted, read_earlier
from streamq.engine.runners.resources import Resources
from streamq.engine.stores.finished import Finished, new_store, open_finished, writable_folder
from streamq.engine.swap import settle, tidy
from streamq.engine.writing import Outcome
from streamq.errors import InputError, explained_os_errors
from streamq.planning import summary
from streamq.planning.folding import fold_decisions
from streamq.planning.layout import Layout
from streamq.planning.messages import folding_warnings, growth_warnings, plan_notes
from streamq.planning.options import Options
from streamq.planning.summary import plan_warnings
from streamq.recipes.dialects import native
from streamq.recipes.presets import PRESETS
from streamq.results import (
    JobResult,
    PlanSummary,
    Presets,
    Progress,
    RecipeText,
)

if TYPE_CHECKING:
    from distributed import Client

_NOT_REHASHED = "This run did not rehash the finished weights. `streamq verify` checks every byte."


def quantize(
    source: Location,
    output: Location,
    *,
    to: str | None = None,
    runtime: str | None = None,
    text_only: bool = False,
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
    text: Location | Sequence[Location] | None = None,
    iters: int | None = None,
    tokens: int | None = None,
    tensor_type: str | Sequence[str] = (),
    tensor_type_file: Location | Sequence[Location] = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    pure: bool = False,
    pre_tokenizer: str | None = None,
    override_kv: str | Sequence[str] = (),
    kv_cache: str | None = None,
    replace_non_finite: bool = False,
    revision: str | None = None,
    strict: bool = False,
    restart: bool = False,
    update: bool = False,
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
    options = Options(
        source,
        output,
        to=to,
        runtime=runtime,
        text_only=text_only,
        bits=bits,
        group_size=group_size,
        size=size,
        bpw=bpw,
        method=method,
        shard_size=shard_size,
        recipe=recipe,
        rule=rule,
        family=family,
        emit=emit,
        imatrix=imatrix,
        text=text,
        iters=iters,
        tokens=tokens,
        tensor_type=tensor_type,
        tensor_type_file=tensor_type_file,
        output_tensor_type=output_tensor_type,
        token_embedding_type=token_embedding_type,
        pure=pure,
        pre_tokenizer=pre_tokenizer,
        override_kv=override_kv,
        kv_cache=kv_cache,
        replace_non_finite=replace_non_finite,
        revision=revision,
        strict=strict,
    )
    source_once = SharedSource(options) if update else None
    planner, folder = Planner(options, resources, source_once), writable_folder(output)
    with _explained_for(folder), undone_if_refused(folder):
        settle(folder)
        if source_once and (updated := _update(planner, source_once, folder, resources, restart)):
            planned, outcome, of_workers = updated
        else:
            planner = Planner(options, resources, follows_source=True) if update else planner
            planned = planner.for_job(folder, restart)
            _tell_early(planned)
            with planned.resources.runner(planned.needs) as runner:
                store = new_store(folder, planned.work)
                outcome = Job(planned.work, store, runner, restart, follows_source=update).run()
            of_workers = runner.warnings
    work, _, _, notes, warnings, _ = planned
    notes = [*notes, *(() if work.kept else plan_notes(work.plan))]
    later = (warning for stage in work.stages for warning in stage.warnings)
    warnings = [*dict.fromkeys([*plan_warnings(work.plan), *warnings, *later]), *of_workers]
    result = _job_result(folder, work.layout, outcome, started, warnings, notes)
    return replace(result, coverage=next(filter(None, (s.coverage for s in work.stages)), None))


def _tell_early(planned: Planned) -> None:
    work = planned.work
    is_long = any(stage.core_seconds for stage in work.stages)  # Then the end is too late.
    early = [*work.plan.rounding.warnings, *planned.warnings] if is_long else []
    for warning in [*growth_warnings(work.plan), *early]:
        notices.tell(warning)


def _update(
    planner: Planner, source: SharedSource, folder: Folder, resources: Resources, restart: bool
) -> tuple[Planned, Outcome, Sequence[str]] | None:
    """None where there is no finished output, and so the job runs as ever."""
    from streamq.api import updating  # Other jobs start sooner without it.

    if restart:
        raise InputError("--update keeps what it can, and --restart nothing. Leave out one.")
    old = read_earlier(folder)
    if not isinstance(old, Finished) or is_deleted(folder, old.manifest):
        return None
    planned = updating.plan_update(old, source, planner, resources)
    if updating.is_idle(planned):
        tidy(folder)
        return planned, Outcome(old.manifest, old.store.layout.piece_count, True), ()
    with (
        planned.resources.runner(planned.needs) as runner,
        updating.replacing(folder, old.manifest.checksum) as inner,
    ):
        outcome = updating.update_job(planned.work, inner, runner).run()
    return planned, outcome, runner.warnings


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
    runtime: str | None = None,
    text_only: bool = False,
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
    text: Location | Sequence[Location] | None = None,
    iters: int | None = None,
    tokens: int | None = None,
    tensor_type: str | Sequence[str] = (),
    tensor_type_file: Location | Sequence[Location] = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    pure: bool = False,
    pre_tokenizer: str | None = None,
    override_kv: str | Sequence[str] = (),
    kv_cache: str | None = None,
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
    options = Options(
        source,
        output,
        to=to,
        runtime=runtime,
        text_only=text_only,
        bits=bits,
        group_size=group_size,
        size=size,
        bpw=bpw,
        method=method,
        shard_size=shard_size,
        recipe=recipe,
        rule=rule,
        family=family,
        emit=emit,
        imatrix=imatrix,
        text=text,
        iters=iters,
        tokens=tokens,
        tensor_type=tensor_type,
        tensor_type_file=tensor_type_file,
        output_tensor_type=output_tensor_type,
        token_embedding_type=token_embedding_type,
        pure=pure,
        pre_tokenizer=pre_tokenizer,
        override_kv=override_kv,
        kv_cache=kv_cache,
        replace_non_finite=replace_non_finite,
        revision=revision,
        strict=strict,
    )
    planner = Planner(options, resources)
    folder = LocalFolder(os.devnull) if output is None else writable_folder(output)
    with explained_os_errors(os.fspath(source)):
        with planner.naming_the_nearest_family():
            work, needs, resources, notes, warnings, nearby = planner.for_dry_run(
                folder, output is not None
            )
        disk = disk_needed(work, new_store(folder, work), resources.is_cluster)
    cap, tasks, peak, _ = resources.allot(needs)
    found = summary.summarize(work.plan, disk, peak, cap, tasks, explain)
    files = list(map(folder.shown, found.files))
    if start := planner.nearest_family():
        found = replace(
            found, notes=[*found.notes, start[0]], family_file="\n".join([*start[1], ""])
        )
    notes, warnings = [*notes, *found.notes], [*found.warnings, *warnings]
    found = replace(found, core_seconds=sum(stage.core_seconds for stage in work.stages) or None)
    return replace(found, files=files, notes=notes, warnings=warnings, nearby_sizes=list(nearby))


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
    from streamq.engine.export import Export  # Other jobs start sooner without it.

    origin, folder = output_at(store), writable_folder(output)
    with _explained_for(folder):
        finished = open_finished(origin)
        work = Export(finished)
        needs = finished.memory_needs(
            not all(isinstance(each, LocalFolder) for each in (origin, folder))
        )
        with resources.runner(needs) as runner:
            outcome = Job(work, new_store(folder, work), runner, restart).run()
    return _job_result(folder, work.layout, outcome, started, [*runner.warnings], [])


def recipe(
    source: Location,
    *,
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> RecipeText:
    """What the options of `quantize` come to for this source, as a short recipe to edit."""
    resources = Resources(memory, workers, progress=progress)
    with explained_os_errors(os.fspath(source)):
        planned = Planner(Options(source, **options), resources).as_ordered()
    folded = fold_decisions(planned.decisions, planned.settings.to)
    return RecipeText(native.write(folded), plan_warnings(planned) + folding_warnings(planned))


def presets() -> Presets:
    return Presets(PRESETS)


def _explained_for(output: Folder) -> AbstractContextManager[None]:
    return explained_os_errors(output.locate(), lambda: holds_finished_work(output))


def _job_result(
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
        output=folder.locate(manifest.files[0].name if folder.is_named_as_file else ""),
        fingerprint=manifest.fingerprint,
        already_finished=outcome.already_finished,
        pieces=layout.piece_count,
        pieces_resumed=outcome.pieces_resumed,
        output_bytes=manifest.output_bytes,
        bits_per_weight=totals.bits_per_weight,
        quantized_share=totals.quantized_share,
        relative_error=manifest.error.relative,
        seconds=time.monotonic() - started,
        warnings=[*warnings, *manifest.warnings],
        notes=[*notes, _NOT_REHASHED] if outcome.already_finished else notes,
        method=manifest.settings.method,
    )
