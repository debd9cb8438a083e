"""Sorts a model's tensors into those that are settled, and the units that a budget moves."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from streamq.budget.menus import Menu
from streamq.codecs.affine import Affine
from streamq.codecs.codec import Codec
from streamq.codecs.copy import COPY
from streamq.containers.dtypes import byte_size
from streamq.models.weights import Model, TargetTensor
from streamq.planning.decisions import Outline, obstacle_to_quantizing
from streamq.planning.folding import fold_decisions
from streamq.planning.rounding import Importance
from streamq.planning.selection import Selection
from streamq.planning.settings import AUTO, LOW_BIT_BUDGETS, Settings
from streamq.recipes.recipe import BUDGET, Recipe
from streamq.targets import TARGETS
from streamq.targets.target import Decision

# Whatever still has this after the user's rules is the budget's to decide.
_OPEN = Recipe(BUDGET, default=Affine(4, 64).name)


class Stack(NamedTuple):
    """What is measured as one: a matrix, or the same matrix of all of a layer's experts."""

    tensors: list[TargetTensor]

    @property
    def first(self) -> TargetTensor:
        return self.tensors[0]

    def loses(self, codec: Codec) -> bool:
        return codec.quantizes and not Decision(self.first, codec, "").is_repack

    def size(self, codec: Codec) -> int:
        parts = codec.parts(Decision(self.first, codec, "").dtype, self.first.shape)
        return len(self.tensors) * sum(byte_size(part.dtype, part.shape) for part in parts)


@dataclass(frozen=True)
class Unit:
    """Stacks that get one codec."""

    stacks: list[Stack]
    sizes: dict[Codec, int]  # Its choices, with the bytes of each.


class Units:
    def __init__(self, settings: Settings, model: Model, group_size: int | None) -> None:
        self._settings, target = settings, TARGETS[settings.to]
        self.tensors = target.arrange(model)
        menu = Menu(target, model, group_size, LOW_BIT_BUDGETS in settings.updates)
        self._model = model
        self._selection = selection = Selection(
            replace(settings, recipes=(_OPEN, *settings.recipes)), model, self.tensors
        )
        self._settled: dict[str, Codec] = {}
        ruled: dict[str, Codec] = {}
        ties: dict[str, list[TargetTensor]] = defaultdict(list)
        for tensor, history in zip(self.tensors, selection.history, strict=True):
            if obstacle_to_quantizing(tensor):
                continue
            is_spared = history[0].codec == COPY
            if len(history) == 1 and is_spared:
                self._settled[tensor.name] = COPY
            elif len(history) == 1:
                ties[menu.tie(tensor)].append(tensor)
            elif not is_spared:
                ruled.setdefault(menu.tie(tensor), history[-1].codec)
        for tie in ruled.keys() & ties.keys():
            self._settled |= {tensor.name: ruled[tie] for tensor in ties.pop(tie)}
        self.free = [_unit(list(_stacks(tensors)), menu) for tensors in ties.values()]

    def usual_outline(self) -> Outline:
        """What the method of measuring is chosen on: about 4.5 bits, and no sample can be tuned."""
        settings = self._settings
        if settings.tuning or settings.calibration:
            settings = replace(settings, method=AUTO, tuning=None, calibration=None)
        decisions = [
            Decision(tensor, codec, "")
            for unit in self.free
            for codec in [_usual_codec(unit)]
            for stack in unit.stacks
            for tensor in stack.tensors
        ]
        return Outline(settings, self._model, self._selection, decisions)

    def keep_to(self, importance: Importance) -> bool:
        """Takes the codecs that need importance from the units that have none; says if it did."""
        unguided = [(unit, codec) for unit in self.free for codec in _unguided(unit, importance)]
        for unit, codec in unguided:
            del unit.sizes[codec]
        return bool(unguided)

    def settings(self, codecs: Sequence[Codec]) -> Settings:
        """With one codec for each free unit, as a recipe under the user's."""
        chosen = self._settled | {
            tensor.name: codec
            for unit, codec in zip(self.free, codecs, strict=True)
            for stack in unit.stacks
            for tensor in stack.tensors
        }
        decisions = [Decision(t, chosen[t.name], "") for t in self.tensors if t.name in chosen]
        recipe = replace(fold_decisions(decisions, self._settings.to), dialect=BUDGET)
        return replace(self._settings, recipes=(recipe, *self._settings.recipes))


def _stacks(tensors: Sequence[TargetTensor]) -> Iterator[Stack]:
    alike: dict[object, list[TargetTensor]] = defaultdict(list)
    for tensor in tensors:
        weight = tensor.weights[0]
        kind = weight.layer, tensor.role, tensor.shape, tensor.dtype, tensor.source_codec
        alike[tensor.name if weight.expert is None else kind].append(tensor)
    return map(Stack, alike.values())


def _unit(stacks: list[Stack], menu: Menu) -> Unit:
    first, *others = (menu.codecs(stack.first) for stack in stacks)
    shared = [codec for codec in first if all(codec in own for own in others)] or [COPY]
    return Unit(stacks, {codec: sum(stack.size(codec) for stack in stacks) for codec in shared})


def _unguided(unit: Unit, importance: Importance) -> list[Codec]:
    needy = [c for c in unit.sizes if c.needs_importance and any(s.loses(c) for s in unit.stacks)]
    weights = (tensor.weights[0] for stack in unit.stacks for tensor in stack.tensors)
    return needy if needy and not all(map(importance.covers, weights)) else []


def _usual_codec(unit: Unit) -> Codec:
    weights = sum(len(stack.tensors) * math.prod(stack.first.shape) for stack in unit.stacks)
    return min(
        unit.sizes,
        key=lambda codec: (
            not any(stack.loses(codec) for stack in unit.stacks),
            abs(16 * unit.sizes[codec] - 9 * weights),
        ),
    )
