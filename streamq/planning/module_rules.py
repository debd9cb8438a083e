"""Holds the dialects that name PyTorch modules against a model, each by its own precedence."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from streamq.codecs import CODECS
from streamq.codecs.copy import COPY
from streamq.models.roles import Role
from streamq.recipes.dialects import auto_round, compressed_config
from streamq.recipes.number_sets import expand
from streamq.recipes.recipe import Choice, Recipe, Rule
from streamq.recipes.uniform import SPARED_ON_SERVERS, is_never_a_matrix
from streamq.targets.target import TargetTensor

MODULE_DIALECTS = (auto_round.DIALECT, compressed_config.DIALECT)


@dataclass
class Matches:
    choices: list[tuple[int, Choice]] = field(default_factory=list)  # By tensor, weakest first.
    missed: list[str] = field(default_factory=list)  # Names that match nothing,
    idle: list[str] = field(default_factory=list)  # and patterns.
    matched: bool = False


def match_modules(recipe: Recipe, tensors: Sequence[TargetTensor]) -> Matches:
    matcher = _Matcher(recipe, tensors)
    if recipe.dialect == auto_round.DIALECT:
        matcher.as_auto_round()
    else:
        matcher.as_compressed_tensors()
    return matcher.found


def _keys(rule: Rule) -> Iterator[str]:
    yield from (name for folded in rule.tensors for name in expand(folded))
    if rule.regex:
        yield rule.regex


class _Matcher:
    def __init__(self, recipe: Recipe, tensors: Sequence[TargetTensor]) -> None:
        self.recipe, self.tensors, self.found = recipe, tensors, Matches()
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
            self.found.choices += [
                (index, choice)
                for index in self.linear.values()
                if self.tensors[index].role in SPARED_ON_SERVERS and not self.tensors[index].refusal
            ]
        for rule in self.recipe.rules:
            for key in _keys(rule):
                if rule.regex:
                    matches = re.compile(key).match
                    names = list(filter(matches, self.linear))
                    known = bool(names) or any(map(matches, self.others))
                else:
                    names, known = [key] * (key in self.linear), key in self.others
                self._give(names, rule, key, is_pattern=bool(rule.regex))
                self._note(rule, key, known or bool(names))

    def as_auto_round(self) -> None:
        candidates = self._within_blocks()
        # An exact name wins, and then the first pattern: so the last pattern is the weakest.
        entries = [(rule, key) for rule in reversed(self.recipe.rules) for key in _keys(rule)]
        for rule, key in entries:
            if key in self.linear:
                continue
            search = None if rule.exact_only else self._search_for(key, rule)
            names: list[str] = []
            if search:
                names = list(filter(search, candidates)) or list(filter(search, self.linear))
                self._give(names, rule, key, is_pattern=True)
            self._note(
                rule,
                key,
                bool(names or key in self.others or (search and any(map(search, self.others)))),
            )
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
        inside = [name for name in roles if name.startswith(blocks)]
        self.found.matched = bool(inside)
        self.found.idle += [
            f"block {block}" for block in blocks if not any(n.startswith(block) for n in inside)
        ]
        outside = Choice(COPY, "outside the recipe's block_name_to_quantize")
        for name, role in roles.items():
            if not name.startswith(blocks):
                self.found.choices.append((self.linear[name], outside))
            elif default and role in (Role.TOWER, Role.OUTER):
                choice = Choice(CODECS[default], "in the recipe's block_name_to_quantize")
                self.found.choices.append((self.linear[name], choice))
        return inside

    def _search_for(self, key: str, rule: Rule) -> Callable[[str], object] | None:
        """None where it is quick to see that a plain key matches nothing: thousands may."""
        if not rule.regex and not all(map(self.has_word, key.split("."))):
            return None
        search = re.compile(key).search
        return search if rule.regex or search(self.text) else None

    def _give(self, names: list[str], rule: Rule, key: str, is_pattern: bool) -> None:
        entry = f"the pattern {key}" if is_pattern else "its own entry"
        reason = f"{entry} in the {self.recipe.dialect} recipe"
        choice = Choice(CODECS[rule.codec], reason, is_explicit=True)
        self.found.choices += [(self.linear[name], choice) for name in names]
        self.found.matched |= bool(names) and (rule.codec != COPY.name or self.only_spares)

    def _note(self, rule: Rule, key: str, is_known: bool) -> None:
        if not is_known and rule.regex:
            self.found.idle.append(rule.selector())
        elif not is_known:
            self.found.missed.append(key)
