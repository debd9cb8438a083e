"""Finds which rule wins for each output tensor, and which rules match nothing."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from streamq.checkpoints.name_search import NameSearch
from streamq.checkpoints.packings.powers_of_two import has_other_scales
from streamq.codecs import CODECS
from streamq.codecs.codec import Codec
from streamq.codecs.copy import COPY
from streamq.errors import InputError
from streamq.models.roles import Role
from streamq.models.weights import Model, TargetTensor
from streamq.planning.module_rules import MODULE_DIALECTS, entry_reason, match_modules
from streamq.planning.name_index import WHOLE, NameIndex, WeightIndex
from streamq.planning.settings import Settings
from streamq.planning.unmatched import refusal, refuse_other_model, report_unmatched
from streamq.recipes.dialects import native, tensor_types
from streamq.recipes.limits import checked
from streamq.recipes.patterns import expand, parse_numbers
from streamq.recipes.presets import preset_choices
from streamq.recipes.reading import explained
from streamq.recipes.recipe import BUDGET, Choice, Recipe, Rule
from streamq.recipes.uniform import is_never_a_matrix, uniform_choice
from streamq.results import UnmatchedRule
from streamq.targets import TARGETS
from streamq.targets.target import SPARED_TOWER

_MOST_SHADOWED = 5

_BY_BUDGET = "chosen for the budget"


class _Decider(NamedTuple):
    recipe: int
    rule: int  # From 1; 0 is the recipe's default or preset.


class Selection:
    def __init__(self, settings: Settings, model: Model, tensors: Sequence[TargetTensor]) -> None:
        self._settings, self._model, self._tensors = settings, model, tensors
        self._target = TARGETS[settings.to]
        self._uniform = self._target.plain_codec(settings.bits, settings.group_size)
        # With some tensors at 8 bits and the others at 4, a model would be both large and coarse.
        self._repacks_fp8 = not any(has_other_scales(weight.stored) for weight in model.weights)
        self._repacks = any(map(self._repacked_as, tensors))
        self.names = NameIndex(model, tensors)
        # For each tensor, all that applied to it, from the weakest to the one that won.
        self.history = [[self._without_rules(tensor)] for tensor in tensors]
        self._by_expert: dict[int, dict[int, Choice]] = {}
        self.unmatched: list[UnmatchedRule] = []
        self._deciders = [_Decider(-1, 0)] * len(tensors)
        self._tried: set[_Decider] = set()
        search = NameSearch()
        for position, recipe in enumerate(settings.recipes):
            with explained(f"The {recipe.dialect} recipe"):  # It may come from a manifest.
                self._apply(position, checked(recipe), search)
        self.overruled = list(self._overruled())
        places = {tensor.name: index for index, tensor in enumerate(tensors)}
        self.choices = [self._winner(places[t.same_as or t.name]) for t in tensors]

    def _without_rules(self, tensor: TargetTensor) -> Choice:
        settings = self._settings
        if own := self._repacked_as(tensor):
            return Choice(own, "the source is quantized already")
        if settings.bits == 16:
            return Choice(COPY, "--bits 16 only converts the layout")
        reason = f"--bits {settings.bits} --group-size {settings.group_size}"
        choice = uniform_choice(tensor.role, self._uniform, reason, self._target.spared)
        if self._repacks and choice.codec != COPY and not tensor.weights[0].is_quantized:
            return Choice(COPY, "the quantized source leaves it unquantized")
        return choice

    def _repacked_as(self, tensor: TargetTensor) -> Codec | None:
        own = tensor.source_codec if self._settings.repack and not tensor.refusal else None
        if own == CODECS["mxfp8"] and not self._repacks_fp8:
            return None
        target, own = self._target, own and self._target.kept_codec(own)
        return own if own and target.holds(target.own_codec(own, tensor)) else None

    def _for_every_tensor(self, recipe: Recipe) -> list[Choice]:
        if recipe.preset:
            text = [tensor for tensor in self._tensors if not tensor.in_tower]  # They come first.
            spared = [Choice(COPY, SPARED_TOWER[Role.TOWER])] * (len(self._tensors) - len(text))
            return preset_choices(recipe.preset, self._model, text) + spared
        if recipe.default is None:
            return []
        verb = "leaves it alone" if recipe.default == COPY.name else "has it as its default"
        codec, reason = CODECS[recipe.default], f"the {recipe.dialect} recipe {verb}"
        reason = _BY_BUDGET if recipe.dialect == BUDGET else reason
        return [
            uniform_choice(tensor.role, codec, reason, self._target.spared)
            for tensor in self._tensors
        ]

    def _apply(self, position: int, recipe: Recipe, search: NameSearch) -> None:
        for index, choice in enumerate(self._for_every_tensor(recipe)):
            if not position:  # What lies under a whole recipe is not worth explaining.
                self.history[index] = [choice]
            self._assign((index, WHOLE), choice, _Decider(position, 0))
        missed: list[str] = []
        idle: list[str] = []
        matched: set[Role] = set()
        rules = recipe.rules
        if recipe.dialect in MODULE_DIALECTS:
            found = match_modules(recipe, self._tensors, search)
            for indices, choice in found.choices:
                for index in indices:
                    self._assign((index, WHOLE), choice, _Decider(position, 0))
            missed, idle, rules = found.missed, found.idle, ()
            matched = {Role.LINEAR} if found.matched else set()
        for number, rule in enumerate(rules, 1):
            before = len(missed)
            places = self.select(rule, missed, search)
            # A pattern such as down_proj that also fits the language model is meant for that.
            places = [place for place in places if not self._tensors[place[0]].in_tower] or places
            matched.update(self._tensors[index].role for index, _ in places)
            if not places and len(missed) == before:
                idle.append(rule.selector())
            reason = in_full = _reason(recipe, number, rule)
            if recipe.dialect == tensor_types.DIALECT and self._is_one_layer(places):
                reason = entry_reason(recipe, None)
            choices = [Choice(CODECS[rule.codec], reason, own, in_full) for own in (False, True)]
            for index, weight in places:
                is_aimed = bool(rule.tensors) or not is_never_a_matrix(self._tensors[index].role)
                is_aimed &= recipe.dialect != BUDGET  # Its rules by role also reach vectors.
                self._assign((index, weight), choices[is_aimed], _Decider(position, number))
        reports = report_unmatched(recipe, missed, idle, self._model, self.names, search)
        if (
            (recipe.rules or recipe.blocks)
            and not matched
            and not all(report.dropped for report in reports)
        ):
            raise refusal(recipe, reports, self._model)
        refuse_other_model(recipe, matched, reports, self._model)
        self.unmatched += reports

    def _is_one_layer(self, places: list[WeightIndex]) -> bool:
        return len({self._tensors[index].weights[0].layer for index, _ in places}) == 1

    def select(self, rule: Rule, missed: list[str], search: NameSearch) -> list[WeightIndex]:
        """Adds the rule's names that match nothing to `missed`."""

        def found(lookups: Iterable[tuple[str, list[WeightIndex]]]) -> set[WeightIndex]:
            places: set[WeightIndex] = set()
            for name, own in lookups:
                places.update(own)
                if not own:
                    missed.append(name)
            return places

        named = []
        if rule.tensors:
            names = (name for folded in rule.tensors for name in expand(folded))
            named.append(found((name, self.names.exactly(name)) for name in names))
        if rule.patterns:
            named.append(found((each, self.names.matching(each, search)) for each in rule.patterns))
        if rule.regex:
            named.append(found([(rule.regex, self.names.searched(rule.regex, search))]))
        if rule.is_output:
            held = [tensor.role for tensor in self._tensors]
            role = Role.HEAD if Role.HEAD in held else Role.EMBEDDING
            named.append({(index, WHOLE) for index, own in enumerate(held) if own is role})
        places = (
            functools.reduce(_common, named)
            if named
            else {(i, WHOLE) for i in range(len(self._tensors))}
        )
        runs = parse_numbers(rule.layers) if rule.layers else None

        @functools.cache
        def in_layers(layer: int | None) -> bool:
            return runs is None or (layer is not None and any(layer in run for run in runs))

        def fits(tensor: TargetTensor) -> bool:
            return in_layers(tensor.weights[0].layer) and (not roles or tensor.role in roles)

        roles = set(rule.roles)
        chosen = sorted(place for place in places if fits(self._tensors[place[0]]))
        search.account(len(chosen))
        return chosen

    def _assign(self, place: WeightIndex, choice: Choice, decider: _Decider) -> None:
        index, weight = place
        self._deciders[index] = decider
        self._tried.add(decider)
        history = self.history[index]
        if weight == WHOLE:
            self._by_expert.pop(index, None)
        else:
            if index not in self._by_expert:
                count = len(self._tensors[index].weights)
                self._by_expert[index] = dict.fromkeys(range(count), history[-1])
            self._by_expert[index][weight] = choice
        if history[-1] != choice:
            history.append(choice)

    def _overruled(self) -> Iterator[str]:
        """Whole recipes that decide nothing, and tensor types that their own list shadows."""
        winners = set(self._deciders)
        for position, recipe in enumerate(self._settings.recipes):
            own = {decider for decider in self._tried if decider.recipe == position}
            if own and not own & winners and not recipe.sections:
                what = recipe.rules[0].selector() if len(recipe.rules) == 1 else recipe.dialect
                yield f"{what} decides nothing, since a later recipe or rule overrules all of it."
            elif recipe.dialect == tensor_types.DIALECT and position == max(
                w.recipe for w in winners
            ):
                for decider in sorted(own - winners, reverse=True)[:_MOST_SHADOWED]:
                    yield (
                        f"The tensor type for {recipe.rules[decider.rule - 1].regex} decides "
                        "nothing, since the first match wins and an earlier one matches too."
                    )

    def _winner(self, index: int) -> Choice:
        winner, tensor = self.history[index][-1], self._tensors[index]
        each = self._by_expert.get(index, {})
        if odd := [number for number, choice in each.items() if choice.codec != winner.codec]:
            usual = next(number for number, choice in each.items() if choice == winner)
            first, second = (
                f"expert {tensor.weights[n].expert} gets {each[n].codec.name} ({each[n].reason})"
                for n in (usual, odd[0])
            )
            raise InputError(
                f"{tensor.name} holds a layer's experts in one tensor, so they need one codec, but "
                f"{first} and {second}. Give them all the same, as with --rule "
                f"'{tensor.name.removesuffix('.weight')}={winner.codec.name}'."
            )
        return winner


def _common(first: set[WeightIndex], second: set[WeightIndex]) -> set[WeightIndex]:
    return {
        (index, weight)
        for own, other in ((first, second), (second, first))
        for index, weight in own
        if (index, weight) in other or (index, WHOLE) in other
    }


def _reason(recipe: Recipe, number: int, rule: Rule) -> str:
    if recipe.dialect == BUDGET:
        return _BY_BUDGET
    if recipe.dialect == native.COMMAND_LINE:
        return f"--rule for {rule.selector()}"
    if recipe.dialect == native.DIALECT:
        return f"rule {number} of the recipe ({rule.selector()})"
    if recipe.dialect == tensor_types.TYPE_OPTIONS:
        return "--output-tensor-type" if rule.is_output else "--token-embedding-type"
    return entry_reason(recipe, rule.regex)
