"""Gives each weight its place in a tensor of llama.cpp's."""

from streamq.models.roles import Role
from streamq.models.weights import Model, Weight
from streamq.targets.gguf.architectures.architecture import Architecture
from streamq.targets.target import TargetTensor, refuse_mixed_dtypes

_ONLY_F32 = (Role.ROUTER, Role.NORM, Role.BIAS, Role.PARAMETER)


def arrange(model: Model, architecture: Architecture) -> list[TargetTensor]:
    config = model.config
    assert config
    keys = {id(spec): key for key, spec in config.family.weights.items()}
    groups: dict[str, list[Weight]] = {}
    for weight in model.weights:
        key = keys[id(weight.spec)]
        if key in architecture.paired:
            weight = weight.with_paired_rows(config.count("head_dim"))
        prefix = "" if weight.layer is None else f"blk.{weight.layer}."
        groups.setdefault(prefix + architecture.tensors[key], []).append(weight)

    tensors = []
    for name, weights in groups.items():
        first, last = weights[0], weights[-1]
        refuse_mixed_dtypes(model, name, weights)
        halves = 1 if first.spec is last.spec else 2
        if halves == 2:
            weights.sort(key=lambda weight: (weight.expert, weight.spec.half))
        plain = first.spec.role in _ONLY_F32 or keys[id(first.spec)] in architecture.unquantized
        refusal = "llama.cpp never quantizes it" if plain else None
        tensors.append(TargetTensor(name, weights, first.expert is not None, refusal, halves))
    return tensors
