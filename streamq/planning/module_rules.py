"""Holds the dialects that name PyTorch modules against a model, each by its own precedence."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from streamq.checkpoints.name_search import NameSearch
from streamq.codecs import CODECS
from streamq.codecs.copy import COPY
from streamq.models.roles import Role
from streamq.models.weights import TargetTensor
from streamq.recipes.dialects import auto_round, compressed_config
from streamq.recipes.patterns import expand
from streamq.recipes.recipe import Choice, Recipe, Rule
from streamq.recipes.uniform import SPARED_ON_SERVERS, is_never_a_matrix

MODULE_DIALECTS = (auto_round.DIALECT, compressed_config.DIALECT)


@dataclass
class Matches:
    choices: list[tuple[list[int], Choice]] = field(default_factory=list)  # The weakest first.
    missed: list[str] = field(default_factory=list)  # Names and patterns that match nothing,
    idle: list[str] = field(default_factory=list)  # and blocks.
    matched: bool = False


def match_modules(recipe: Recipe, tensors: Sequence[TargetTensor], search: NameSearch) -> Matches:
    matcher = _ModuleMatcher(recipe, tensors, search)
    if recipe.dialect == auto_round.DIALECT:
        matcher.as_auto_round()
    else:
        matcher.as_compressed_tensors()
    return matcher.found


def entry_reason(recipe: Recipe, pattern: str | None) -> str:
    entry = f"the pattern {pattern}" if pattern else "its own entry"
    return f"{entry} in the {recipe.dialect} recipe"


def _keys(rule: Rule) -> Iterator[str]:
    yield from (name for folded in rule.tensors for name in expand(folded))
    if rule.regex:
        yield rule.regex


class _ModuleMatcher:
    def __init__(self, recipe: Recipe, tensors: Sequence[TargetTensor], search: NameSearch) -> None:
        self.recipe, self.tensors, self.search, self.found = recipe, tensors, search, Matches()
        names = [tensor.name.removesuffix(".weight") for tensor in tensors]
        self.linear = {
            name: index
            for index, (name, tensor) in enumerate(zip(names, tensors, strict=True))
            if not is_never_a_matrix(tensor.role) and tensor.role is not Role.EMBEDDING
        }
        self.others = {name for name in names if name not in self.linear}
        self.others |= {"lm_head"} - self.linear.keys()  # A tied head is a module with no tensor.
        codecs = {recipe.default, *(rule.codec for rule in recipe.rules)}
        self.only_spares = codecs <= {None, COPY.name}
        self.text = "\n".join(names)
        self.has_word = functools.cache(self.text.__contains__)

    def as_compressed_tensors(self) -> None:
        default = self.recipe.default
        if default and default != COPY.name:
            self.found.matched = bool(self.linear)
            choice = Choice(CODECS[default], "the recipe's target Linear")
            spared = [
                index
                for index in self.linear.values()
                if self.tensors[index].role in SPARED_ON_SERVERS and not self.tensors[index].refusal
            ]
            self.found.choices.append((spared, choice))
        winners: dict[str, Rule] = {}
        for rule in self.recipe.rules:
            for key in _keys(rule):
                if rule.regex:
                    names = self.search.filter(key, self.linear, from_start=True)
                    others = self.search.filter(key, self.others, from_start=True)
                else:
                    names, others = [key] * (key in self.linear), [key] * (key in self.others)
                winners |= dict.fromkeys(others, rule)
                self._give(names, rule, key, is_pattern=bool(rule.regex))
                self._note(key, bool(names or others), len(names))
        self._report_tables({n: rule for n, rule in winners.items() if rule.codec != COPY.name})

    def _report_tables(self, wanted: dict[str, Rule]) -> None:
        """The library would quantize an embedding or a tied head that a group names."""
        for index, tensor in enumerate(self.tensors):
            rule = wanted.get(tensor.name.removesuffix(".weight"))
            if rule and tensor.role is Role.EMBEDDING and tensor.refusal:
                choice = Choice(CODECS[rule.codec], entry_reason(self.recipe, None), True)
                self.found.choices.append(([index], choice))
        if "lm_head" in wanted:
            self.found.missed.append("lm_head")

    def as_auto_round(self) -> None:
        candidates = self._within_blocks()
        # An exact name wins, and then the first pattern: so the last pattern is the weakest.
        entries = [(rule, key) for rule in reversed(self.recipe.rules) for key in _keys(rule)]
        for rule, key in entries:
            if key in self.linear:
                continue
            names: list[str] = []
            known = key in self.others
            if not rule.exact_only and (rule.regex or self._may_occur(key)):
                names = self.search.filter(key, candidates) or self.search.filter(key, self.linear)
                self._give(names, rule, key, is_pattern=True)
                known = known or bool(names or self.search.filter(key, self.others))
            self._note(key, known, len(names))
        for rule, key in entries:
            if key in self.linear:
                self._give([key], rule, key, is_pattern=False)

    def _within_blocks(self) -> list[str]:
        blocks, default = self.recipe.blocks, self.recipe.default
        roles = {name: self.tensors[index].role for name, index in self.linear.items()}
        if not blocks:
            inside = [name for name, role in roles.items() if role not in SPARED_ON_SERVERS]
            self.found.matched = bool(inside)
            return inside
        within: set[str] = set()
        for block in blocks:
            if not (own := [name for name in roles if name.startswith(block)]):
                self.found.idle.append(f"block {block}")
            within.update(own)
            self.search.account()
        inside = [name for name in roles if name in within]
        self.found.matched = bool(inside)
        outside = (name for name in roles if name not in within)
        self._add(outside, Choice(COPY, "outside the recipe's block_name_to_quantize"))
        if default:
            unusual = (name for name in inside if roles[name] in (Role.TOWER, Role.OUTER))
            self._add(unusual, Choice(CODECS[default], "in the recipe's block_name_to_quantize"))
        return inside

    def _may_occur(self, key: str) -> bool:
        """A quick test of a plain key, since thousands may match nothing."""
        words = key.split(".")
        return all(map(self.has_word, words)) and bool(
            re.search(".".join(map(re.escape, words)), self.text)
        )

    def _give(self, names: list[str], rule: Rule, key: str, is_pattern: bool) -> None:
        reason = entry_reason(self.recipe, key if is_pattern else None)
        self._add(names, Choice(CODECS[rule.codec], reason, is_explicit=True))
        self.found.matched |= bool(names) and (rule.codec != COPY.name or self.only_spares)

    def _add(self, names: Iterable[str], choice: Choice) -> None:
        if indices := [self.linear[name] for name in names]:
            self.found.choices.append((indices, choice))

    def _note(self, key: str, is_known: bool, matches: int) -> None:
        self.search.account(matches)
        if not is_known:
            self.found.missed.append(key)
