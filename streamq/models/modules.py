"""Reads any architecture under its own names, as the PyTorch modules that a runtime quantizes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError
from streamq.models.config import text_model
from streamq.models.expert_stacks import NUMBERED_NAMES, is_stack, slices
from streamq.models.family import WeightSpec
from streamq.models.module_roles import EXPERT, module_role, number_in
from streamq.models.roles import Role
from streamq.models.tied_heads import has_tied_head
from streamq.models.weights import Model, Weight

_SPECS = {role: WeightSpec(role) for role in Role}
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_fc|c_proj)\.weight$")
_SPELLED_OUT = {short: name for name, short in NUMBERED_NAMES.items()}
_NOTABLE_SHARE = 0.05
_OBSTACLES = {
    Role.EMBEDDING: "an embedding, not a linear layer",
    Role.ROUTER: "runtimes keep routers unquantized",
    Role.NORM: "not a linear layer",
    Role.BIAS: "not a linear layer",
    Role.PARAMETER: "not a linear layer",
}


class Named(NamedTuple):
    name: str
    weight: Weight
    obstacle: str | None  # Why no rule can have it quantized.


class ExpertLoading(NamedTuple):
    """How a runtime takes the experts of one model type."""

    obstacle: str | None = None  # Why they must stay in one tensor.
    numbered: bool = False  # Whether it wants the names w1, w2 and w3,
    spelled_out: bool = False  # or does not take those even from a source that has them.


@dataclass(frozen=True)
class ModuleModel(Model):
    named: list[Named] = field(default_factory=list)
    has_cut_experts: bool = False

    @property
    def family_name(self) -> str | None:
        return model_type_of(self.checkpoint)


def model_type_of(checkpoint: Checkpoint) -> str:
    """Of the language model."""
    config = checkpoint.config or {}
    name = text_model(config).get("model_type") or config.get("model_type")
    return name if isinstance(name, str) and name and name.isprintable() else "unknown"


def read_modules(checkpoint: Checkpoint, experts: ExpertLoading) -> ModuleModel:
    reader = _Reader(checkpoint, experts)
    tensors = sorted(checkpoint.tensors.values(), key=lambda stored: _in_order(stored.name))
    named = [each for stored in tensors for each in reader.take(stored)]
    if len({each.name for each in named}) < len(named):
        raise InputError(
            f"{checkpoint.source.locate()} holds the same experts both fused and one by one. "
            "Remove one of the two."
        )
    weights = [each.weight for each in named]
    has_cut = any(weight.shape != weight.stored.shape for weight in weights)
    return ModuleModel(checkpoint, weights, {}, None, tuple(_notes(named)), named, has_cut)


def _in_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _notes(named: list[Named]) -> Iterator[str]:
    sizes: dict[str, list[tuple[int, str]]] = {}
    for name, weight, obstacle in named:
        if obstacle and weight.spec.role not in (Role.EMBEDDING, Role.HEAD, Role.ROUTER):
            sizes.setdefault(obstacle, []).append((math.prod(weight.shape), name))
    total = max(1, sum(math.prod(each.weight.shape) for each in named))
    for obstacle, own in sizes.items():
        if (share := sum(size for size, _ in own) / total) > _NOTABLE_SHARE:
            yield f"{share:.0%} of the weights, such as {max(own)[1]}, are left alone: {obstacle}."


class _Reader:
    def __init__(self, checkpoint: Checkpoint, experts: ExpertLoading) -> None:
        self.experts, self.model_type = experts, model_type_of(checkpoint)
        config = checkpoint.config or {}
        self.values: dict[str, Any] = text_model(config)
        self.is_tied = has_tied_head(config)
        # A layer that widens is taller than wide, unless it is stored as [in, out].
        self.has_conv1d = any(
            name.endswith((".c_attn.weight", ".c_fc.weight"))
            and len(stored.shape) == 2
            and stored.shape[0] < stored.shape[1]
            for name, stored in checkpoint.tensors.items()
        )

    def take(self, stored: StoredTensor) -> Iterator[Named]:
        name, layer = stored.name, number_in(stored.name)
        if not is_stack(stored):
            role, match = module_role(name, stored.shape), EXPERT.fullmatch(name)
            expert = int(match[2]) if match else None
            weight = Weight(_SPECS[role], stored, stored.shape, 0, layer, expert)
            if match and self.experts.spelled_out and match[3] in _SPELLED_OUT:
                name = f"{name[: match.start(3)]}{_SPELLED_OUT[match[3]]}{name[match.end(3) :]}"
            yield Named(name, weight, self._obstacle(name, role))
            return
        hidden, obstacle = self.values.get("hidden_size"), self.experts.obstacle
        cut = None if obstacle else slices(stored, self.model_type, hidden, self.experts.numbered)
        if cut is None:
            obstacle = obstacle or "the config's hidden_size does not show how to cut these experts"
            role = Role.BIAS if len(stored.shape) == 2 else Role.EXPERT_GATE
            if role is not Role.BIAS and re.search("down_proj|output_linear", name):
                role = Role.EXPERT_DOWN
            yield Named(name, Weight(_SPECS[role], stored, stored.shape, layer=layer), obstacle)
            return
        for own, expert, shape, start, strides in cut:
            role = module_role(own, shape)
            weight = Weight(_SPECS[role], stored, shape, start, layer, expert, strides=strides)
            yield Named(own, weight, self._obstacle(own, role))

    def _obstacle(self, name: str, role: Role) -> str | None:
        if role is Role.HEAD and self.is_tied:
            return "the head is tied to the embedding"
        if self.has_conv1d and _CONV1D.search(name):
            return "a Conv1D, stored as [in, out], not a linear layer"
        if name.endswith(".dt_proj.weight"):
            return "Mamba multiplies by this weight directly, past its linear layer"
        return _OBSTACLES.get(role)
