"""Spends a budget: from settings and a limit to the plan that is expected to lose least."""

import math
from collections.abc import Sequence
from dataclasses import replace

from streamq.budget.allocation import Option, allocate, least_harms
from streamq.budget.limits import Limit
from streamq.budget.measuring import Measurements
from streamq.budget.sensitivity import Sensitivity
from streamq.budget.units import Unit, Units
from streamq.codecs.codec import Codec
from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.engine.job import run_early
from streamq.engine.runners.resources import Resources
from streamq.errors import InputError
from streamq.methods import choose_method
from streamq.methods.method import Inputs
from streamq.models.weights import Model
from streamq.planning.decisions import make_outline
from streamq.planning.plan import FittedPlan, Plan, make_plan
from streamq.planning.settings import LOW_BIT_BUDGETS, RECIPE, SEARCH, SECOND_SEARCH, Settings
from streamq.planning.summary import totals
from streamq.results import NearbySize
from streamq.sizes import MiB

_KERNELS = 80 * MiB  # Of all the codecs that are measured, beyond those of a uniform job.
# A mix has longer headers, config and manifest than a uniform plan. Leaving it this share of the
# budget spares a large model a second try.
_MARGIN = 1 / 5000
_FOLLOWS = "This follows the method and choices of the job that the output holds"
_NEARBY = (-30, -20, -10, -5, 0, 5, 10, 20, 40)  # Per cent.


class Fitting:
    """The recipe follows from the command and the method alone, whatever the cap is."""

    def __init__(
        self, model: Model, settings: Settings, inputs: Inputs, limit: Limit, strict: bool
    ) -> None:
        self._model, self._settings, self._inputs = model, settings, inputs
        self._checkpoint, self._limit, self._strict = model.checkpoint, limit, strict
        self._units = Units(settings, model, limit.group_size)
        if not any(len(unit.sizes) > 1 for unit in self._units.free):
            raise InputError(
                f"{limit.option} has nothing to decide for {self._checkpoint.source.locate()}: "
                "rules or the target fix every tensor's codec. Leave it out, or give fewer rules."
            )
        self._rounding = choose_method(self._units.usual_outline(), inputs)
        self._is_narrowed = self._units.keep_to(self._rounding.importance)
        self._smallest = [min(unit.sizes, key=unit.sizes.__getitem__) for unit in self._units.free]

    def smallest_plan(self) -> Plan:
        """Refuses all that can be refused from headers."""
        plan = self._plan(self._smallest)
        if self._limit.counted(plan) > self._limit.allowed(plan):
            raise self._refusal(plan)
        return plan

    def fit(self, resources: Resources, output: Folder | None) -> FittedPlan:
        """With an `output`, what it estimates is kept there for the job, and for a resumed one."""
        plan, limit = self.smallest_plan(), self._limit
        allowed, least = limit.allowed(plan), self._spent(self._smallest)
        allowance = allowed - (limit.counted(plan) - least)
        needs = plan.memory_needs(not isinstance(self._checkpoint.source.folder, LocalFolder))
        del plan
        rounding = self._rounding
        is_second = rounding.settings.method == SEARCH and SECOND_SEARCH in self._settings.updates
        measurements = Measurements(self._checkpoint, rounding, self._units.free, is_second)
        bookkeeping = needs.bookkeeping + self._rounding.driver_bytes
        needs = replace(needs, program=needs.program + _KERNELS, bookkeeping=bookkeeping)
        if output is None:  # A dry run touches no cluster.
            resources = Resources(resources.memory, resources.workers, progress=resources.progress)
        with resources.runner(needs) as runner:
            if stages := measurements.stages():
                run_early(stages, self._checkpoint, runner, output)
        is_linear = LOW_BIT_BUDGETS not in self._settings.updates
        sensitivity = Sensitivity(self._units.tensors, is_linear)
        menus = [_options(unit, measurements, sensitivity) for unit in self._units.free]
        del measurements
        least = sum(min(menu.values()).size for menu in menus)
        options = [list(menu.values()) for menu in menus]
        while True:
            allowance = max(least, allowance - int(allowed * _MARGIN) * limit.counts_headers)
            picks = allocate(options, allowance)
            codecs = [list(menu)[pick] for menu, pick in zip(menus, picks, strict=True)]
            if allowance == least == self._spent(self._smallest) and limit.counts_headers:
                codecs = self._smallest  # Another of the same size may have longer headers.
            plan = self._plan(codecs)
            if (excess := limit.counted(plan) - allowed) <= 0:
                nearby = _nearby(plan, options, self._spent(codecs), least)
                return FittedPlan(plan, self._notes(plan, allowed + excess), needs.program, nearby)
            if allowance == least:
                raise self._refusal(plan)
            allowance = self._spent(codecs) - excess
            del plan

    def _plan(self, codecs: Sequence[Codec]) -> Plan:
        outline = make_outline(self._model, self._units.settings(codecs))
        return make_plan(outline, choose_method(outline, self._inputs), self._strict)

    def _spent(self, codecs: Sequence[Codec]) -> int:
        return sum(unit.sizes[codec] for unit, codec in zip(self._units.free, codecs, strict=True))

    def _refusal(self, smallest: Plan) -> InputError:
        ruled = " and these rules" * bool(self._settings.recipes)
        lead = ""
        if self._inputs.earlier:
            lead = f" {_FOLLOWS}. To replace that job, add --restart."
        elif self._is_narrowed and not self._rounding.importance.tables:
            lead = " With --imatrix, smaller types are possible."
        return InputError(
            f"{self._checkpoint.source.locate()} does not fit that {self._limit.option}. With --to "
            f"{smallest.settings.to}{ruled}, the smallest budget that can be met is "
            f"{self._limit.tightest_for(smallest)}.{lead}"
        )

    def _notes(self, plan: Plan, counted: int) -> list[str]:
        share = counted / self._limit.allowed(plan)
        rest = " The rest buys no step that would lower the error." * (share < 0.99)
        earlier, own = self._inputs.earlier, plan.settings.as_options()
        is_another = bool(earlier) and earlier.get(RECIPE) != own[RECIPE]
        return [
            *[f"{_FOLLOWS}. For a new job's mix, name another output."] * is_another,
            f"The mix takes {share:.2%} of the {self._limit.option} budget.{rest} "
            "`streamq recipe` with the same options prints it.",
        ]


def _nearby(plan: Plan, options: list[list[Option]], spent: int, least: int) -> list[NearbySize]:
    """Only sizes that can be met, and that lose less than the one before."""
    steps = [plan.output_bytes * share // 100 for share in _NEARBY]
    steps = [step for step in steps if spent + step >= least]
    harms = least_harms(options, [spent + step for step in steps])
    if not (own := harms[steps.index(0)]):
        return []
    weights, bits, _ = totals(plan.layout)
    return [
        NearbySize(plan.output_bytes + step, bits + 8 * step / weights, harm / own)
        for step, harm, before in zip(steps, harms, [math.inf, *harms], strict=False)
        if harm < before or not step
    ]


def _options(
    unit: Unit, measurements: Measurements, sensitivity: Sensitivity
) -> dict[Codec, Option]:
    options = {}
    for codec, size in unit.sizes.items():
        harm = 0.0
        for stack in unit.stacks:
            if (error := measurements.error(stack, codec)) is None:
                break
            harm += sensitivity.harm(stack.first, error)
        else:
            options[codec] = Option(size, harm)
    # If no codec can encode it, the job says why.
    return options or {codec: Option(size, 0.0) for codec, size in unit.sizes.items()}
