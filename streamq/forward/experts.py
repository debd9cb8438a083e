"""A layer's routed experts, run one at a time in place of transformers' fused tensors."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from streamq.forward.parameters import WeightTensors
from streamq.forward.skeleton import cannot_run
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight

# Gets a matrix and the activations that it is about to multiply, with columns on the last axis.
Observer = Callable[[Weight, Tensor], None]


@dataclass(frozen=True)
class Projection:
    weight: Weight
    bias: Weight | None

    def __call__(self, inputs: Tensor, tensors: WeightTensors, observe: Observer | None) -> Tensor:
        if observe:
            observe(self.weight, inputs)
        bias = tensors(self.bias) if self.bias else None
        return nn.functional.linear(inputs, tensors(self.weight), bias)


@dataclass(frozen=True)
class Expert:
    gate: Projection | None
    up: Projection
    down: Projection

    @property
    def weights(self) -> list[Weight]:
        parts = filter(None, (self.gate, self.up, self.down))
        return [weight for part in parts for weight in (part.weight, part.bias) if weight]


@dataclass(frozen=True)
class Experts:
    module: Any  # transformers' own, for its activation. Its parameters stay on the meta device.
    each: list[Expert]

    def run(
        self,
        tensors: WeightTensors,
        observe: Observer | None,
        inputs: Tensor,
        chosen: Tensor,
        shares: Tensor,
    ) -> Tensor:
        """`chosen` and `shares` are [tokens, experts for each]. An idle expert is not read."""
        total = torch.zeros_like(inputs)
        if inputs.is_meta:  # A rehearsal, of the worst case: one expert gets every token.
            groups = [torch.empty(len(inputs), dtype=torch.long, device="meta")]
        else:
            counts = chosen.flatten().bincount(minlength=len(self.each)).tolist()
            groups = list(torch.split(chosen.flatten().argsort(stable=True), counts))
        for number, picks in enumerate(groups):
            if len(picks):
                tokens = picks // chosen.shape[1]
                outputs = self.run_one(number, inputs.index_select(0, tokens), tensors, observe)
                total.index_add_(0, tokens, outputs * shares.flatten()[picks, None])
        return total

    def run_one(
        self, number: int, inputs: Tensor, tensors: WeightTensors, observe: Observer | None = None
    ) -> Tensor:
        expert = self.each[number]
        inner = expert.up(inputs, tensors, observe)
        if expert.gate is None:
            inner = self.module.act_fn(inner)
        else:
            halves = expert.gate(inputs, tensors, observe), inner
            joined = torch.stack(halves, -2 if self.module.is_concatenated else -1).flatten(-2)
            inner = self.module._apply_gate(joined)
        return expert.down(inner, tensors, observe)


def find_experts(model: Model, layer: nn.Module, weights: Sequence[Weight]) -> Experts | None:
    """`weights` are those of the layer's routed experts."""
    if not weights:
        return None
    # transformers marks the modules whose experts can be run by another implementation.
    modules: list[Any] = [part for part in layer.modules() if hasattr(part, "is_concatenated")]
    each = _grouped(weights)
    if len(modules) != 1 or not each or not _fits(modules[0], each, weights):
        cause = (
            f"the experts of its {type(layer).__name__} are not those of {weights[0].stored.name}"
        )
        raise cannot_run(model, cause)
    return Experts(modules[0], each)


def _grouped(weights: Sequence[Weight]) -> list[Expert]:
    by_name = {(weight.expert, weight.spec.mlx_name): weight for weight in weights}
    found: dict[int, dict[Role, Projection]] = defaultdict(dict)
    for weight in weights:
        bias = by_name.get((weight.expert, weight.spec.mlx_name.removesuffix("weight") + "bias"))
        found[weight.expert or 0][weight.spec.role] = Projection(weight, bias)
    return [
        Expert(own.get(Role.EXPERT_GATE), own[Role.EXPERT_UP], own[Role.EXPERT_DOWN])
        for _, own in sorted(found.items())
        if Role.EXPERT_UP in own and Role.EXPERT_DOWN in own
    ]


def _fits(module: Any, each: list[Expert], weights: Sequence[Weight]) -> bool:
    used = [weight for expert in each for weight in expert.weights]
    size = sum(torch.Size(weight.shape).numel() for weight in used)
    return bool(
        len(used) == len(weights)
        and size == sum(tensor.numel() for tensor in module.state_dict().values())
        and module.has_gate == (each[0].gate is not None)
        and module.is_concatenated != each[0].up.weight.spec.interleaved
        and not getattr(module, "has_post_expert_norm", False)
    )
