"""Spends a budget: from an order and a limit to the plan that is expected to lose least."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from streamq.budget.allocation import Option, allocate
from streamq.budget.limits import Limit
from streamq.budget.measuring import Measurements
from streamq.budget.sensitivity import Sensitivity
from streamq.budget.units import Unit, Units
from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs.codec import Codec
from streamq.containers.local_folder import LocalFolder
from streamq.engine.estimate import Estimate
from streamq.engine.runners.resources import Resources
from streamq.errors import InputError
from streamq.importance.coverage import driver_bytes
from streamq.planning.order import Order
from streamq.planning.plan import Plan, make_plan, read_model
from streamq.planning.settings import AUTO
from streamq.sizes import MiB

_KERNELS = 80 * MiB  # Of all the codecs that are measured, beyond those of a uniform job.
# A mix has longer headers, config and manifest than a uniform plan. Leaving it this share of the
# budget spares a large model a second try.
_MARGIN = 1 / 5000


class Fitted(NamedTuple):
    plan: Plan
    notes: list[str]
    program: int  # The memory that the process keeps from measuring.
    estimate: Estimate | None  # Of importance, where measuring made the one that the plan needs.


class Fitting:
    def __init__(self, checkpoint: Checkpoint, order: Order, limit: Limit, strict: bool) -> None:
        self._checkpoint, self._limit, self._strict = checkpoint, limit, strict
        # The recipe must follow from the command alone, whatever the output holds.
        self._order = order._replace(why_rtn=None)
        self._model = read_model(checkpoint, order.settings)
        self._units = Units(order.settings, self._model, limit.group_size)
        if not any(len(unit.sizes) > 1 for unit in self._units.free):
            raise InputError(
                f"{limit.option} has nothing to decide for {checkpoint.source.locate()}: rules or "
                "the target fix every tensor's codec. Leave it out, or give fewer rules."
            )
        self._smallest = [min(unit.sizes, key=unit.sizes.__getitem__) for unit in self._units.free]

    def smallest_plan(self) -> Plan:
        """Refuses all that can be refused from headers."""
        plan = self._plan(self._smallest)
        if self._limit.counted(plan) > self._limit.allowed(plan):
            raise self._refusal(plan)
        return plan

    def fit(self, resources: Resources) -> Fitted:
        """Measures on this machine's threads, also where the job runs on a cluster."""
        plan, limit = self.smallest_plan(), self._limit
        allowed, least = limit.allowed(plan), self._spent(self._smallest)
        allowance = allowed - (limit.counted(plan) - least)
        needs = plan.memory_needs(not isinstance(self._checkpoint.source.folder, LocalFolder))
        del plan
        measurements = Measurements(_untuned(self._order), self._model, self._units.free)
        needs = dataclasses.replace(needs, program=needs.program + _KERNELS)
        if estimated := measurements.importance.estimated_from:
            needs = needs.with_search(0, driver_bytes(estimated))
        local = Resources(resources.memory, resources.workers, progress=resources.progress)
        with local.runner(needs) as runner:
            measurements.complete(runner)
        sensitivity = Sensitivity(self._units.tensors)
        menus = [_options(unit, measurements, sensitivity) for unit in self._units.free]
        estimate = measurements.estimate
        del measurements
        least = sum(min(menu.values()).size for menu in menus)
        while True:
            allowance = max(least, allowance - int(allowed * _MARGIN) * limit.counts_headers)
            picks = allocate([list(menu.values()) for menu in menus], allowance)
            codecs = [list(menu)[pick] for menu, pick in zip(menus, picks, strict=True)]
            if allowance == least == self._spent(self._smallest) and limit.counts_headers:
                codecs = self._smallest  # Another of the same size may have longer headers.
            plan = self._plan(codecs)
            if (excess := limit.counted(plan) - allowed) <= 0:
                notes, is_needed = (
                    self._notes(plan, allowed + excess),
                    plan.importance.estimated_from,
                )
                return Fitted(plan, notes, needs.program, estimate if is_needed else None)
            if allowance == least:
                raise self._refusal(plan)
            allowance = self._spent(codecs) - excess
            del plan

    def _plan(self, codecs: Sequence[Codec]) -> Plan:
        order = self._order._replace(settings=self._units.settings(codecs))
        return make_plan(self._checkpoint, order, self._strict)

    def _spent(self, codecs: Sequence[Codec]) -> int:
        return sum(unit.sizes[codec] for unit, codec in zip(self._units.free, codecs, strict=True))

    def _refusal(self, smallest: Plan) -> InputError:
        ruled = " and these rules" * bool(self._order.settings.recipes)
        return InputError(
            f"{self._checkpoint.source.locate()} does not fit that {self._limit.option}. With --to "
            f"{smallest.settings.to}{ruled}, the smallest budget that can be met is "
            f"{self._limit.tightest_for(smallest)}."
        )

    def _notes(self, plan: Plan, counted: int) -> list[str]:
        share = counted / self._limit.allowed(plan)
        rest = " The rest buys no step that would lower the error." * (share < 0.99)
        return [
            f"The mix takes {share:.2%} of the {self._limit.option} budget.{rest} "
            "`streamq recipe` with the same options prints it."
        ]


def _untuned(order: Order) -> Order:
    """Samples cannot be tuned, so the default method stands in."""
    if not order.settings.tuning:
        return order
    return order._replace(settings=replace(order.settings, method=AUTO, tuning=None))


def _options(
    unit: Unit, measurements: Measurements, sensitivity: Sensitivity
) -> dict[Codec, Option]:
    options = {}
    for codec, size in unit.sizes.items():
        harm = 0.0
        for stack in unit.stacks:
            if (error := measurements.error(stack, codec)) is None:
                break
            harm += error * sensitivity.of(stack.first)
        else:
            options[codec] = Option(size, harm)
    # If no codec can encode it, the job says why.
    return options or {codec: Option(size, 0.0) for codec, size in unit.sizes.items()}
