"""Writes a plan's decisions as the few rules that give them again."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from streamq.codecs.codec import Codec
from streamq.codecs.copy import COPY
from streamq.models.roles import Role
from streamq.planning.decisions import obstacle_to_quantizing
from streamq.recipes.dialects import native
from streamq.recipes.patterns import fold, format_numbers
from streamq.recipes.recipe import Recipe, Rule
from streamq.recipes.uniform import uniform_choice
from streamq.targets import TARGETS
from streamq.targets.target import Decision


def fold_decisions(decisions: Sequence[Decision], target: str) -> Recipe:
    """A default, then rules by role, by role and layer, and last by name."""
    free = [decision for decision in decisions if not obstacle_to_quantizing(decision.tensor)]
    default = _commonest(free)
    by_role: dict[Role, list[Decision]] = defaultdict(list)
    for decision in free:
        by_role[decision.tensor.role].append(decision)

    roles: dict[tuple[str, str], list[Role]] = defaultdict(list)  # By their layers and codec.
    names: dict[str, list[str]] = defaultdict(list)
    for role, own in by_role.items():
        usual = _commonest(own)
        if usual != uniform_choice(role, default, "", TARGETS[target].spared).codec:
            roles["", usual.name].append(role)
        odd = [decision for decision in own if decision.codec != usual]
        if layers := _whole_layers(own, odd):
            for codec, numbers in layers.items():
                roles[format_numbers(numbers), codec].append(role)
        else:
            for decision in odd:
                names[decision.codec.name].append(decision.tensor.name)
    rules = [
        *(
            Rule(codec, tuple(own), layers=layers or None)
            for (layers, codec), own in sorted(roles.items())
        ),
        *(Rule(codec, tensors=fold(own)) for codec, own in sorted(names.items())),
    ]
    return Recipe(native.DIALECT, tuple(rules), default=default.name, target=target)


def _commonest(decisions: Iterable[Decision]) -> Codec:
    counts = Counter(decision.codec for decision in decisions)
    return counts.most_common(1)[0][0] if counts else COPY


def _whole_layers(own: list[Decision], odd: list[Decision]) -> dict[str, list[int]]:
    """The layers of each unusual codec, if no layer has two codecs for this role."""
    codecs: dict[int | None, set[str]] = defaultdict(set)
    for decision in own:
        codecs[decision.tensor.weights[0].layer].add(decision.codec.name)
    layers: dict[str, list[int]] = defaultdict(list)
    for decision in odd:
        layer = decision.tensor.weights[0].layer
        if layer is None or len(codecs[layer]) > 1:
            return {}
        layers[decision.codec.name].append(layer)
    return layers
