"""Says which of a recipe's names and rules match nothing, and what may have been meant."""

import difflib
import itertools
import re
from collections.abc import Iterable

from streamq.checkpoints.name_search import NameSearch
from streamq.errors import InputError, bulleted
from streamq.models.roles import Role
from streamq.models.weights import Model
from streamq.planning.module_rules import MODULE_DIALECTS
from streamq.planning.name_index import NameIndex
from streamq.recipes.dialects import native
from streamq.recipes.patterns import count_names, expand, fold, names_matching, template_of
from streamq.recipes.recipe import Recipe
from streamq.results import UnmatchedRule

# Comparing names is slow, and a person reads only the first few.
_MOST_HINTS, _MOST_COMPARED = 20, 500
_MANY_NAMES = 8
_REGEX_SYNTAX = re.compile(r"^\^?\.\*|\.\*\$?$|[\\^$]")


def report_unmatched(
    recipe: Recipe,
    names: list[str],
    selectors: list[str],
    model: Model,
    index: NameIndex,
    search: NameSearch,
) -> list[UnmatchedRule]:
    reports = [UnmatchedRule(recipe.dialect, selector, 1, None, None) for selector in selectors]
    regexes = {rule.regex for rule in recipe.rules}  # Whose braces are not sets of numbers.
    missed = [name for name in names if name in regexes]
    known = _one_of_each_kind(index.outputs) if missed else []
    label = "regex " if recipe.dialect in MODULE_DIALECTS else ""  # They also list whole names.
    for place, regex in enumerate(missed):
        nearest = _nearest(_REGEX_SYNTAX.sub("", regex), known) if place < _MOST_HINTS else None
        reports.append(UnmatchedRule(recipe.dialect, label + regex, 1, nearest, None))
    folded = fold(name for name in names if name not in regexes)
    known = _one_of_each_kind(index.places) if folded else []
    for place, name in enumerate(folded):
        first, hinted = next(expand(name)), place < _MOST_HINTS
        dropped = _why_dropped(first, model, search, as_pattern=hinted)
        nearest = _nearest(first, known) if hinted and not dropped else None
        reports.append(UnmatchedRule(recipe.dialect, name, count_names(name), nearest, dropped))
    return reports


def describe(rule: UnmatchedRule) -> str:
    # A pasted name may differ from the right one only by a character that does not show.
    name = rule.rule if rule.rule.isprintable() else ascii(rule.rule)
    if rule.dropped:
        return f"{name} (dropped: {rule.dropped})"
    return name + (f" (nearest: {rule.nearest})" if rule.nearest else "")


def refusal(recipe: Recipe, reports: list[UnmatchedRule], model: Model) -> InputError:
    what = "--rule" if recipe.dialect == native.COMMAND_LINE else f"The {recipe.dialect} recipe"
    is_regex = any(rule.regex for rule in recipe.rules)
    hint = "" if is_regex else "; patterns take * and ?, and are not regular expressions"
    return InputError(
        f"{what} matches no tensor of {model.checkpoint.source.locate()}:"
        f"{bulleted(list(map(describe, reports)), 5)}Check that it is meant for this model. "
        f"`streamq plan` shows the names{hint}."
    )


def refuse_other_model(
    recipe: Recipe, matched: set[Role], reports: list[UnmatchedRule], model: Model
) -> None:
    """Nearly every family has the same names for its embedding and head, so those prove nothing."""
    missed = [report for report in reports if not report.dropped]
    count = sum(report.count for report in missed)
    if (
        count >= _MANY_NAMES
        and all(rule.tensors for rule in recipe.rules)
        and matched <= {Role.EMBEDDING, Role.HEAD}
    ):
        raise InputError(
            f"The {recipe.dialect} recipe is for another model than "
            f"{model.checkpoint.source.locate()}: only the embedding or the head matches, and "
            f"{count:,} names do not:{bulleted(list(map(describe, missed)), 5)}"
            "Give this model's recipe, or a preset from `streamq recipe --list`."
        )


def _one_of_each_kind(names: Iterable[str]) -> list[str]:
    kinds = {template_of(name): name for name in sorted(names, reverse=True)}
    return [
        name.removesuffix(".weight") for name in itertools.islice(kinds.values(), _MOST_COMPARED)
    ]


def _nearest(name: str, known: list[str]) -> str | None:
    """A pattern may be a part of a name, so it is also held against parts of that length."""
    wanted, length = template_of(name.removesuffix(".weight"))[:200], name.count(".") + 1

    def likeness(other: str) -> float:
        parts = template_of(other)[:200].split(".")
        runs = {".".join(parts[start : start + length]) for start in range(len(parts))}
        return max(difflib.SequenceMatcher(None, wanted, run).ratio() for run in runs)

    return max(known, key=likeness, default=None)


def _why_dropped(name: str, model: Model, search: NameSearch, as_pattern: bool) -> str | None:
    if reason := model.dropped.get(name) or model.dropped.get(f"{name}.weight"):
        return reason
    if not model.dropped:
        return None
    if model.config and (reason := model.config.family.why_dropped(name, search)):
        return reason
    found = names_matching(name, model.dropped, search) if as_pattern else []
    return model.dropped[found[0]] if found else None
