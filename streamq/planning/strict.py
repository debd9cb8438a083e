"""What --strict asks for."""

from typing import TYPE_CHECKING

from streamq.errors import InputError, bulleted
from streamq.planning.unmatched import describe

if TYPE_CHECKING:
    from streamq.planning.plan import Plan


def refuse_surprises(plan: "Plan") -> None:
    fallbacks = [f"{d.tensor.name}: {d.reason}" for d in plan.decisions if d.is_fallback]
    unmatched = [f"no tensor matches {describe(rule)}" for rule in plan.selection.unmatched]
    if surprises := [
        *plan.model.notes,
        *plan.departures,
        *unmatched,
        *plan.selection.overruled,
        *fallbacks,
    ]:
        raise InputError(
            f"--strict refuses the plan for {plan.model.checkpoint.source.locate()}:"
            f"{bulleted(surprises)}Change the recipe or the options, or leave out --strict."
        )
