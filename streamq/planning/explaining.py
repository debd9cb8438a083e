"""`plan --explain`: which rule won for a tensor, and which lost."""

from streamq.checkpoints.name_search import NameSearch
from streamq.codecs.copy import COPY
from streamq.errors import InputError
from streamq.planning.plan import Plan
from streamq.planning.unmatched import describe, report_unmatched
from streamq.recipes.dialects import native
from streamq.recipes.patterns import fold
from streamq.recipes.reading import explained
from streamq.recipes.recipe import Choice
from streamq.results import Explanation, RuleApplied


def explain(plan: Plan, pattern: str) -> list[Explanation]:
    with explained(f"--explain {pattern!r}"):
        recipe = native.read_option(pattern, COPY.name)
    selection, model, search = plan.selection, plan.model, NameSearch()
    missed: list[str] = []
    indices = sorted({index for index, _ in selection.select(recipe.rules[0], missed, search)})
    if not indices:
        reports = report_unmatched(recipe, missed, [], model, selection.names, search)
        wanted = describe(reports[0]) if reports else pattern
        raise InputError(
            f"--explain: no tensor of the output matches {wanted}. `streamq plan` shows the names."
        )
    return [
        Explanation(
            name=decision.tensor.name,
            sources=list(fold(weight.stored.name for weight in decision.tensor.weights)),
            role=decision.tensor.role.value,
            layer=decision.tensor.weights[0].layer,
            codec=decision.codec.name,
            reason=decision.reason.replace(history[0].reason, _in_full(history[0])),
            rules=[RuleApplied(choice.codec.name, _in_full(choice)) for choice in history],
        )
        for index in indices
        for decision, history in [(plan.decisions[index], selection.history[index][::-1])]
    ]


def _in_full(choice: Choice) -> str:
    return choice.in_full or choice.reason
