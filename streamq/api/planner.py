"""Finds the plan that a command stands for, given its budget, its cap and what the output holds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from streamq.api.tuning import plan_with_text
from streamq.checkpoints.checkpoint import Checkpoint, read_checkpoint
from streamq.checkpoints.packings.as_affine import (
    MOVES_INTEGERS,
    has_symmetric_integers,
    integers_as_affine,
)
from streamq.checkpoints.source import Source, download, find_source
from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.engine.earlier import earlier_identity, earlier_method
from streamq.engine.runners.resources import Resources
from streamq.errors import InputError
from streamq.planning.given_options import Options
from streamq.planning.memory import MemoryNeeds
from streamq.planning.order import Order, order_from
from streamq.planning.plan import Plan, make_plan
from streamq.planning.settings import AUTO
from streamq.sizes import MiB

if TYPE_CHECKING:
    from streamq.api.budgets import BudgetPlanner
    from streamq.engine.estimate import Estimate


class Chosen(NamedTuple):
    order: Order
    plan: Plan
    notes: Sequence[str] = ()
    program: int = 0  # The memory that the process keeps from a budget's measuring,
    estimate: "Estimate | None" = None  # and the importance, if that estimated it.

    def memory_needs(self, output: Folder) -> MemoryNeeds:
        source = self.plan.model.checkpoint.source
        is_streamed = not (isinstance(source.folder, LocalFolder) or source.needs_download)
        needs = self.plan.memory_needs(is_streamed or not isinstance(output, LocalFolder))
        return replace(needs, program=max(needs.program, self.program))


class Planner:
    def __init__(self, arguments: Mapping[str, Any], resources: Resources) -> None:
        """From the arguments of `quantize`. It refuses what is wrong with them alone."""
        self._source, self._revision = arguments["source"], arguments.get("revision")
        self._strict, self._resources = arguments.get("strict", False), resources
        self._order = order_from(arguments)
        self._as_affine = False
        self._budget: BudgetPlanner | None = None
        if (given := Options.among(arguments)).budget:
            from streamq.api import budgets  # Other jobs start sooner without it.

            self._budget = budgets.BudgetPlanner(given, self._revision, self._strict, resources)

    def as_ordered(self) -> Chosen:
        """Whatever an output holds, and whatever the cap."""
        return self._plan(self._order, None)

    def for_job(self, output: Folder, restart: bool) -> Chosen:
        return self._suited(output, continues=not restart, is_job=True)

    def for_dry_run(self, output: Folder, is_named: bool) -> Chosen:
        return self._suited(output, continues=is_named, is_job=False)

    def downloaded(self, chosen: Chosen) -> Plan:
        """The same plan, on a Hub model's files in the local cache."""
        checkpoint = chosen.plan.model.checkpoint
        local = download(checkpoint.source, self._revision, checkpoint.needed_files)
        return plan_with_text(self._read(local), chosen.order, self._strict)

    def _suited(self, output: Folder, continues: bool, is_job: bool) -> Chosen:
        # A manifest may be large, so it is not read where the method is named.
        is_default = self._order.settings.method == AUTO
        earlier = earlier_method(output) if continues and is_default else None
        order = self._order.continuing(earlier)
        chosen = self._plan(order, output if is_job else None)
        if continues and MOVES_INTEGERS in chosen.plan.identity:
            identity = earlier_identity(output)
            if identity and MOVES_INTEGERS not in identity:  # That job encoded them anew.
                del chosen
                self._as_affine = True
                chosen = self._plan(order, output if is_job else None)
        if is_default and not (earlier or self._budget):
            return self._within_cap(chosen, output)
        return chosen

    def _read(self, source: Source) -> Checkpoint:
        checkpoint = read_checkpoint(source)
        return integers_as_affine(checkpoint) if self._as_affine else checkpoint

    def _plan(self, order: Order, output: Folder | None) -> Chosen:
        checkpoint = self._read(find_source(self._source, self._revision))
        try:
            if self._budget:
                return Chosen(order, *self._budget.fit(checkpoint, order, output, self._read))
            return Chosen(order, plan_with_text(checkpoint, order, self._strict))
        except InputError:
            # Repacking can leave nothing to tune, in a command that the first release ran.
            if order.text is None or self._as_affine or not has_symmetric_integers(checkpoint):
                raise
        self._as_affine = True
        return self._plan(order, output)

    def _within_cap(self, chosen: Chosen, output: Folder) -> Chosen:
        """A cap that serves rtn must serve a command that names no method."""
        resources, needs = self._resources, chosen.memory_needs(output)
        least = (needs.on_dask_worker() if resources.is_cluster else needs).peak(1)
        is_estimated = chosen.plan.importance.estimated_from
        if not is_estimated or resources.memory is None or least <= resources.cap():
            return chosen
        order = chosen.order._replace(why_rtn=f"the search needs --memory {-(-least // MiB)}MiB")
        return Chosen(order, make_plan(chosen.plan.model.checkpoint, order, self._strict))
