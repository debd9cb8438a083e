"""A tensor's role, layer and expert from its name, since a manifest records none of them."""

import re

from streamq.containers.dtypes import Shape
from streamq.engine.state.manifest import Manifest
from streamq.families.registry import family_of
from streamq.families.user_family import parse_family
from streamq.models.gguf_model import gguf_role
from streamq.models.roles import Role, module_role, number_in

_NUMBER = re.compile(r"(?<=\.)(?:[0-9]+|\{\w+\})(?=\.)")
_EXPERT = re.compile(r"\.experts\.([0-9]{1,9})\.")
_STACK = re.compile(r"\.(experts|switch_mlp|moe|input_linear|output_linear)\.")
_PREDICTION = re.compile(r"(^|\.)mtp[._]")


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


def layer_of(name: str) -> tuple[bool, int] | None:
    """Whether it is a prediction layer, which are numbered apart, and its number."""
    number = number_in(name)
    return None if number is None else (bool(_PREDICTION.search(name)), number)


def expert_of(name: str) -> int | None:
    match = _EXPERT.search(name)
    return int(match[1]) if match else None
