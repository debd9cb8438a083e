"""A recognized model in llama.cpp's tensors and keys, apart from its tokenizer."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamq.containers.gguf_values import Value, string
from streamq.families.gguf_architecture import Architecture, architecture_of, hyperparameters
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight
from streamq.targets.target import TargetTensor, refuse_mixed_dtypes

_ONLY_F32 = (Role.ROUTER, Role.NORM, Role.BIAS, Role.PARAMETER)


@dataclass(frozen=True)
class Converted:
    tensors: list[TargetTensor]
    metadata: dict[str, Value]  # general.architecture, and the keys under that name.
    computed: dict[str, NDArray[np.float32]]  # Tensors that come from the config.
    warnings: list[str]  # Settings that llama.cpp ignores.
    tokenizer: str | None


def convert(model: Model) -> Converted:
    architecture = architecture_of(model)
    assert model.config
    hparams = hyperparameters(model.config, architecture)
    metadata = {f"{architecture.name}.{key}": value for key, value in hparams.keys.items()}
    return Converted(
        arrange(model, architecture),
        {"general.architecture": string(architecture.name), **metadata},
        hparams.computed,
        hparams.warnings,
        architecture.tokenizer,
    )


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
