"""Plans a release's outputs, and makes them from as few reads of the source as the limits allow."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from streamq.api.planner import Planned, Planner
from streamq.api.shared_source import SharedSource
from streamq.api.updating import is_idle, plan_update, replacing, update_job
from streamq.codecs.copy import COPY
from streamq.engine.disk import disk_needed
from streamq.engine.job import Job
from streamq.engine.resume import is_deleted, read_earlier
from streamq.engine.runners.resources import Resources
from streamq.engine.runners.runner import Runner
from streamq.engine.runners.threads import ThreadRunner
from streamq.engine.shared_reads import LARGEST_WINDOW
from streamq.engine.stores.finished import Finished, new_store
from streamq.engine.writing import Outcome, Writing
from streamq.importance.estimate import Estimate
from streamq.planning.memory import EACH_KERNEL, MemoryNeeds
from streamq.planning.messages import growth_warnings, plan_notes
from streamq.planning.summary import plan_warnings, totals
from streamq.releases.folder import Entry, ReleaseFolder
from streamq.releases.uploads import Uploads
from streamq.releases.writing import Disk, write_all
from streamq.results import ReleasedOutput
from streamq.sizes import MiB

_TORCH = 450 * MiB  # It stays in the driver once a job has run the model.
_KERNELS_OF_A_MIX = 12  # More than a budget's smallest plan has, with those that measure.


@dataclass(frozen=True)
class Footprint:
    """What is kept of a plan while others are made."""

    needs: MemoryNeeds
    kernels: frozenset[object]
    estimate: Estimate | None
    estimate_bytes: int  # Of its needs, what jobs share.
    runs_the_model: bool
    disk_bytes: int
    weight_bytes: int
    largest_file: int


@dataclass(eq=False)
class Order:
    """One output of the release, and what this run has to do for it."""

    entry: Entry
    planner: Planner | None  # None for one that an earlier run listed.
    old_checksum: str | None = None  # Of the finished output that it updates.
    planned: Planned | None = None
    footprint: Footprint | None = None  # None if there is nothing to make.
    result: ReleasedOutput | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class ReleaseJobs:
    release: ReleaseFolder
    source: SharedSource
    resources: Resources
    uploads: Uploads | None
    update: bool
    restart: bool

    def survey(self, order: Order, is_dry: bool) -> None:
        """Refuses all that can be refused before any work."""
        output, planner = self.release.output(order.entry), order.planner
        old = None if planner and self.restart else read_earlier(output)
        if isinstance(old, Finished) and not self.is_deleted(order.entry, old):
            order.old_checksum = old.manifest.checksum
            planned = self._plan_update(order, old, is_dry)
        elif planner:
            planned = planner.outlined(output, self.restart, measures=is_dry)
            if not planner.has_budget or not old:
                store, never = new_store(output, planned.work), lambda *_: False
                Job(
                    planned.work, store, ThreadRunner(1, None), self.restart, never, self.update
                ).survey()
        else:
            planned = None
        if planned:
            self._take(order, planned, is_final=is_dry or bool(order.old_checksum))

    def is_deleted(self, entry: Entry, old: Finished) -> bool:
        return is_deleted(old.store.folder, old.manifest) and not self.release.away(entry, old)

    def _plan_update(self, order: Order, old: Finished, is_dry: bool) -> Planned | None:
        away, own = self.release.away(order.entry, old), self.resources
        on_hub = partial(self.uploads.folder, order.entry, away) if self.uploads else None
        resources = Resources(own.memory, own.workers, progress=own.progress) if is_dry else own
        planned = plan_update(
            old,
            self.source,
            order.planner,
            resources,
            is_asked=self.update,
            away=away,
            elsewhere=on_hub,
        )
        return None if is_idle(planned) else planned

    def _take(self, order: Order, planned: Planned, is_final: bool) -> None:
        work, plan = planned.work, planned.work.plan
        output = self.release.output(order.entry)
        kernels: set[object] = {
            (t.codec, t.dtype) for t in plan.layout.tensors if t.codec != COPY.name
        }
        size, planner = work.output_bytes, order.planner
        files = [file.size for file in work.weight_files if file.name not in work.staying]
        largest, needs = max(files, default=0), planned.needs
        if is_mix := bool(planner and planner.has_budget and not is_final):
            assert planner
            size = max(size, planner.allowed(plan))
            largest = min(size, plan.settings.shard_size or size) if len(files) > 1 else size
            needs = dataclasses.replace(
                needs, program=needs.program + _KERNELS_OF_A_MIX * EACH_KERNEL
            )
        disk = disk_needed(work, new_store(output, work), self.resources.is_cluster)
        disk += (size - work.output_bytes) * (1 + self.resources.is_cluster)
        order.footprint = Footprint(
            needs,
            frozenset(kernels),
            tables if isinstance(tables := plan.rounding.importance.tables, Estimate) else None,
            plan.rounding.driver_bytes,
            any(stage.unrepeatable or stage.core_seconds for stage in work.stages),
            disk,
            (sum(files) + size - work.output_bytes) * (1 + self.resources.is_cluster),
            largest,
        )
        order.planned = None if is_mix else planned
        order.notes = [*planned.notes, *plan_notes(plan) * (not order.old_checksum)]
        order.warnings = [*growth_warnings(plan), *plan_warnings(plan), *planned.warnings]
        order.result = ReleasedOutput(
            order.entry.label,
            plan.settings.to,
            order.entry.path,
            "planned",
            plan.settings.method,
            plan.output_bytes,
            totals(plan.layout).bits_per_weight,
            plan.layout.piece_count,
            len(work.kept),
        )

    def forget_plans_beyond_cap(self, orders: Sequence[Order]) -> None:
        """Those of later groups are made again when their turn comes."""
        for group in self.groups(orders)[1:]:
            for order in group:
                order.planned = None

    def groups(self, orders: Sequence[Order]) -> list[list[Order]]:
        """Each shares one read. A job that runs the model takes the whole cap, so it goes alone."""
        groups: list[list[Order]] = []
        pending = [order for order in orders if order.footprint]
        alone = [order for order in pending if order.footprint and order.footprint.runs_the_model]
        for order in (order for order in pending if order not in alone):
            is_within = groups and self._fits(self.needs([*groups[-1], order], bool(alone)))
            groups += [] if is_within else [[]]
            groups[-1].append(order)
        return [*groups, *([order] for order in alone)]

    def _fits(self, needs: MemoryNeeds) -> bool:
        # On a cluster, a cap is about the workers, which hold no plans.
        own = self.resources
        cap = Resources().cap() if own.is_cluster else own.cap()
        is_kept_by_workers = (
            not (own.is_cluster and own.memory) or needs.on_dask_worker().peak(1) <= own.cap()
        )
        return needs.peak(1) <= cap and is_kept_by_workers

    def needs(self, group: Sequence[Order], has_torch: bool = False) -> MemoryNeeds:
        own = [order.footprint for order in group if order.footprint]
        if len(own) == 1:
            return own[0].needs
        first = max(own, key=lambda each: each.needs.program)
        others = {kernel for each in own for kernel in each.kernels} - first.kernels
        return MemoryNeeds(
            first.needs.program + len(others) * EACH_KERNEL + has_torch * _TORCH,
            sum(each.needs.bookkeeping - each.estimate_bytes for each in own)
            + max(each.estimate_bytes for each in own),
            max(each.needs.each_task for each in own) + LARGEST_WINDOW,
            any(each.needs.remote for each in own),
            first.needs.is_large,
        )

    def make(self, group: Sequence[Order], disk: int | None) -> list[str]:
        """It returns warnings about workers."""
        for order in group:
            if not order.planned:
                self._plan_again(order)
        if not (group := [order for order in group if order.planned]):
            return []
        assert group[0].planned
        resources = group[0].planned.resources if len(group) == 1 else self.resources
        with resources.runner(self.needs(group)) as runner, ExitStack() as stack:
            opened = [self._open(order, runner, stack) for order in group]
            jobs = {
                o.entry.path: job
                for o, job in zip(group, opened, strict=True)
                if isinstance(job, Writing)
            }
            entries = [order.entry for order in group if order.entry.path in jobs]
            limit = Disk(self.release, self.uploads, disk) if disk and self.uploads else None
            write_all([*jobs.values()], entries, runner, limit)
            for order, job in zip(group, opened, strict=True):
                self._note(order, job.finish() if isinstance(job, Writing) else job)
        return list(runner.warnings)

    def _plan_again(self, order: Order) -> None:
        output = self.release.output(order.entry)
        if order.old_checksum:
            planned = self._plan_update(order, self.release.finished(order.entry), is_dry=False)
        else:
            assert order.planner
            planned = order.planner.for_job(output, self.restart)
        if planned:
            self._take(order, planned, is_final=True)

    def _open(self, order: Order, runner: Runner, stack: ExitStack) -> Writing | Outcome:
        assert order.planned
        work, output = order.planned.work, self.release.output(order.entry)
        elsewhere = partial(self.release.is_sent, order.entry)
        if order.old_checksum:
            inner = stack.enter_context(replacing(output, order.old_checksum))
            job = update_job(work, inner, runner, elsewhere)
        else:
            job = Job(work, new_store(output, work), runner, self.restart, elsewhere, self.update)
        return stack.enter_context(job.opened())

    def _note(self, order: Order, outcome: Outcome) -> None:
        assert order.planned and order.result
        stages, order.planned = order.planned.work.stages, None
        order.warnings += (warning for stage in stages for warning in stage.warnings)
        order.warnings += outcome.manifest.warnings
        order.result = dataclasses.replace(
            order.result,
            state="updated" if order.old_checksum else "made",
            pieces_resumed=outcome.pieces_resumed,
        )
