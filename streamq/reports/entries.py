"""The output's tensors, each with all that the page says about it.

A tensor's role, layer and expert come from its name, since a manifest records none of them.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from streamq.containers.dtypes import Shape
from streamq.engine.state.manifest import Manifest, MeasuredError, OutputRecord
from streamq.families.registry import family_of
from streamq.families.user_family import parse_family
from streamq.models.gguf_model import gguf_role
from streamq.models.roles import Role, module_role, number_in

_NUMBER = re.compile(r"(?<=\.)(?:[0-9]+|\{\w+\})(?=\.)")
_EXPERT = re.compile(r"\.experts\.([0-9]{1,9})\.")
_STACK = re.compile(r"\.(experts|switch_mlp|moe|input_linear|output_linear)\.")
_PREDICTION = re.compile(r"(^|\.)mtp[._]")
Layer = tuple[bool, int]
Key = TypeVar("Key")


class Roles:
    def __init__(self, manifest: Manifest) -> None:
        self._is_gguf = manifest.settings.to == "gguf"
        text = manifest.settings.family
        self._family = parse_family(text, "the manifest") if text else family_of(manifest.family)
        self._known: dict[str, Role] = {}
        for spec in reversed(self._family.weights.values()) if self._family else ():
            for name in (*spec.names, *spec.fused, spec.mlx_name):
                self._known[self._template(name)] = spec.role

    def _template(self, name: str) -> str:
        if family := self._family:
            name = family.renamed(name)
            if family.prediction_prefix and name.startswith(family.prediction_prefix):
                name = family.layer_prefix + name.removeprefix(family.prediction_prefix)
        return _NUMBER.sub("#", name)

    def of(self, name: str, shape: Shape) -> Role:
        if self._is_gguf:
            return gguf_role(name, len(shape))
        template = self._template(name)
        if template not in self._known:
            self._known[template] = _conventional(name, shape)
        return self._known[template]


def _conventional(name: str, shape: Shape) -> Role:
    if len(shape) != 3 or not _STACK.search(name):
        return module_role(name, shape)
    if re.search("down_proj|output_linear", name):
        return Role.EXPERT_DOWN
    return Role.EXPERT_UP if ".up_proj" in name else Role.EXPERT_GATE


def _layer_of(name: str) -> Layer | None:
    """Whether it is a prediction layer, which are numbered apart, and its number."""
    number = number_in(name)
    return None if number is None else (bool(_PREDICTION.search(name)), number)


class TensorSummary(NamedTuple):
    name: str
    role: Role
    layer: Layer | None
    codec: str
    weights: int
    size: int
    error: MeasuredError | None  # None if it is not quantized.
    experts: dict[int, float]  # The relative error of each, where that is known.
    reason: str
    is_fallback: bool


class Totals(NamedTuple):
    weights: int
    size: int
    error: float | None  # Relative, over the quantized tensors.

    @property
    def bits(self) -> float:
        return 8 * self.size / max(1, self.weights)


def entries_of(manifest: Manifest) -> list[TensorSummary]:
    roles = Roles(manifest)
    reasons = {name: each.reason for each in reversed(manifest.tensors) for name in each.outputs}
    return [
        TensorSummary(
            output.name,
            roles.of(output.name, output.shape),
            _layer_of(output.name),
            output.codec,
            math.prod(output.shape),
            output.size,
            output.error if output.is_quantized else None,
            _expert_errors(output) if output.is_quantized else {},
            output.fallback or reasons.get(output.name, ""),
            bool(output.fallback),
        )
        for output in manifest.outputs
    ]


def _expert_errors(output: OutputRecord) -> dict[int, float]:
    if not output.expert_errors and (expert := _EXPERT.search(output.name)):
        return {int(expert[1]): output.error.relative}
    return dict(enumerate(output.expert_errors))


def total(entries: Sequence[TensorSummary]) -> Totals:
    errors = [(entry.error, entry.weights) for entry in entries if entry.error]
    lost = energy = 0.0
    for error, count in errors:
        if error.relative > 0:  # A repacked tensor loses nothing, and its norm is not recorded.
            typical = error.rmse / error.relative
            lost += error.rmse * error.rmse * count
            energy += typical * typical * count
    relative = math.sqrt(lost / energy) if 0 < energy < math.inf else 0.0
    size = sum(entry.size for entry in entries)
    return Totals(sum(entry.weights for entry in entries), size, relative if errors else None)


def grouped(
    entries: Iterable[TensorSummary], key: Callable[[TensorSummary], Key]
) -> dict[Key, list[TensorSummary]]:
    groups: dict[Key, list[TensorSummary]] = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return dict(groups)
