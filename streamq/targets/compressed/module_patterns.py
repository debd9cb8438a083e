"""Says in few regular expressions which modules have which codec.

A runtime holds them against its own modules, whose names may differ from the checkpoint's:
transformers moves the language model under another prefix, and calls every MoE block `mlp`. So a
pattern says only as much as it must to tell its modules from those with another codec.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from streamq.codecs.codec import Codec
from streamq.codecs.copy import COPY
from streamq.models.roles import EXPERT, TOWER, Role
from streamq.recipes.uniform import is_never_a_matrix
from streamq.targets.target import Decision

ANY_EXPERT = r"\.\d+\.\w+"
_ANY_PREFIX = r"(.*\.)?"
# It also covers a tied head of any name, which the checkpoint does not show.
_OUTSIDE_LAYERS = r"(?!(.*\.)?\d+(\.|$))"
_IN_LAYER = re.compile(r"((?:[^.]+\.)*?)([^.]+)\.([0-9]{1,9})\.(.+)")


class Pattern(NamedTuple):
    text: str  # A module's whole name, or a regular expression that matches from its start.
    is_regex: bool
    codec: Codec
    is_for_experts: bool = False


def linear_layers(decisions: Sequence[Decision]) -> dict[str, Decision]:
    """By module, with routers and Conv1D, which a runtime may take for linear layers."""
    return {module: d for module, d in _matrices(decisions) if d.tensor.role is not Role.EMBEDDING}


def _matrices(decisions: Sequence[Decision]) -> Iterator[tuple[str, Decision]]:
    for decision in decisions:
        if len(decision.tensor.shape) == 2 and not is_never_a_matrix(decision.tensor.role):
            yield decision.tensor.name.removesuffix(".weight"), decision


def with_one_expert(decisions: Sequence[Decision]) -> list[Decision]:
    """It stands for all of its layer, which have one codec and are most of the tensors."""
    first: dict[object, Decision] = {}
    for decision in decisions:
        name, weight = decision.tensor.name, decision.tensor.weights[0]
        is_expert = weight.expert is not None and weight.layer is not None
        key = (
            (name.rpartition(".experts.")[0], weight.spec.role, weight.shape) if is_expert else name
        )
        first.setdefault(key, decision)
    return list(first.values())


def split_at_layer(module: str) -> tuple[str, ...] | None:
    """The prefix, the name of the list of layers, the layer's number, and the rest."""
    match = _IN_LAYER.fullmatch(module)
    return match.groups() if match else None


def stack_of(module: str) -> str | None:
    """The list of layers that it is in, such as model.layers."""
    match = _IN_LAYER.fullmatch(module)
    return match[1] + match[2] if match else None


def patterns_of(decisions: Sequence[Decision]) -> list[Pattern]:
    """Each linear layer matches one with its codec. Only in a tower may it match another too."""
    decisions = with_one_expert(decisions)
    layers = linear_layers(decisions)
    patterns = []
    towers = {name: d.codec for name, d in layers.items() if re.match(TOWER, name)}
    if set(towers.values()) == {COPY}:
        patterns.append(Pattern(TOWER, True, COPY))
        layers = {name: each for name, each in layers.items() if name not in towers}
    # What is named like an embedding may be a linear layer.
    tables = {module: d for module, d in _matrices(decisions) if d.tensor.role is Role.EMBEDDING}
    if not any(re.match(_OUTSIDE_LAYERS, n) and d.codec != COPY for n, d in layers.items()):
        patterns.append(Pattern(_OUTSIDE_LAYERS, True, COPY))
        tables = {n: d for n, d in tables.items() if not re.match(_OUTSIDE_LAYERS, n)}
    layers |= tables
    heads = [name for name, each in layers.items() if each.tensor.role is Role.HEAD]
    if "lm_head" not in layers:  # It is tied, or it has this name only once it is loaded.
        codec = layers[heads[0]].codec if len(heads) == 1 else COPY
        patterns.append(Pattern("lm_head", False, codec))

    # By the list, the part of the name after the layer's number, and that number.
    places: dict[tuple[str, str, int], dict[str, Codec]] = defaultdict(dict)
    for name, decision in layers.items():
        if match := _IN_LAYER.fullmatch(name):
            prefix, stack, number, rest = match.groups()
            tail = _tail(name, rest, decision.tensor.role)
            places[stack, tail, int(number)][prefix] = decision.codec
        else:
            patterns.append(Pattern(name, False, decision.codec))
    numbers: dict[tuple[str, str, Codec], list[int]] = defaultdict(list)
    nested = {tail for _, tail, _ in places if re.search(r"\.\d", tail)}  # Lists within lists.
    for (stack, tail, number), codecs in places.items():
        ending = rf"{re.escape(stack)}\.{number}\.{tail}"
        agree = len(set(codecs.values())) == 1 and not any(t.endswith(ending) for t in nested)
        for prefix, codec in codecs.items():
            start = _ANY_PREFIX if agree else re.escape(prefix)
            numbers[start + re.escape(stack), tail, codec].append(number)
    for (start, tail, codec), own in numbers.items():
        listed = "|".join(map(str, sorted(set(own))))
        text = rf"{start}\.({listed})\.{tail}$"
        patterns.append(Pattern(text, True, codec, tail.endswith(f"experts{ANY_EXPERT}")))
    return patterns


def _tail(name: str, rest: str, role: Role) -> str:
    parts = [re.escape(part) for part in rest.split(".")]
    if role is Role.ROUTER and parts[-1] == "gate":
        parts[-1] = "(gate|router)"
    elif EXPERT.fullmatch(name) and role is not Role.ROUTER and len(parts) > 2:
        parts[-2:] = r"\d+", r"\w+"  # All of a layer's experts have one codec.
    return r"\.".join(r"(\w+_moe|mlp)" if part == "block_sparse_moe" else part for part in parts)
