"""A recognized model in llama.cpp's tensors and keys, apart from its tokenizer."""

from dataclasses import dataclass, field, replace

import numpy as np
from msgspec.structs import replace as changed

from streamq.checkpoints.cuts import Formula
from streamq.checkpoints.gguf import ARCHITECTURE
from streamq.containers.dtypes import Floats
from streamq.containers.gguf_values import Value, string
from streamq.errors import InputError
from streamq.families.gguf_architecture import (
    Architecture,
    architecture_of,
    hyperparameters,
    refuse_unrunnable,
)
from streamq.models.family import ModelConfig
from streamq.models.gguf_model import GgufModel, layer_of
from streamq.models.roles import Role
from streamq.models.weights import Model, TargetTensor, Weight
from streamq.targets.target import group_weights

NEVER_QUANTIZED = "llama.cpp never quantizes it"
_ONLY_F32 = (Role.ROUTER, Role.NORM, Role.BIAS, Role.PARAMETER)


@dataclass(frozen=True)
class ArrangedModel(GgufModel):
    """With all that its file is to hold."""

    tensors: list[TargetTensor] = field(default_factory=list)
    computed: dict[str, Floats] = field(default_factory=dict)  # Tensors that come from the config.
    tower_metadata: dict[str, Value] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    embedded_files: set[str] = field(default_factory=set)


def convert(model: Model) -> ArrangedModel:
    architecture = architecture_of(model)
    assert model.config
    refuse_unrunnable(model.config, architecture)  # It has no names for such a model's weights.
    tensors = arrange(model, architecture)
    blocks = 1 + max(layer_of(tensor.name) or 0 for tensor in tensors)
    hparams = hyperparameters(model.config, architecture, blocks - model.config.layers)
    metadata = {f"{hparams.architecture}.{key}": value for key, value in hparams.keys.items()}
    return ArrangedModel(
        **vars(model),
        metadata={ARCHITECTURE: string(hparams.architecture), **metadata},
        tensors=tensors,
        computed=hparams.computed,
        warnings=hparams.warnings,
    )


def with_literal_keys(model: ArrangedModel) -> ArrangedModel | None:
    """None where the config's meaning is just as it is spelled."""
    assert model.config
    config, architecture = model.config.literal(), architecture_of(model)
    if architecture.is_newer or not (config.overruled or config.values["rope_scaling"]):
        return None
    try:
        hparams = hyperparameters(config, architecture)
    except InputError:  # Read so, it has no GGUF form.
        return None
    prefix = f"{architecture.name}."
    own = {prefix + key: value for key, value in hparams.keys.items()}
    others = {key: value for key, value in model.metadata.items() if not key.startswith(prefix)}
    metadata = {ARCHITECTURE: others[ARCHITECTURE], **own, **others}
    is_same = metadata == model.metadata and all(
        np.array_equal(values, hparams.computed.get(name, ()))
        for name, values in model.computed.items()
    )
    if is_same and not config.overruled:
        return None
    return replace(model, config=config, metadata=metadata, computed=hparams.computed)


def arrange(model: Model, architecture: Architecture) -> list[TargetTensor]:
    config = model.config
    assert config
    keys = {id(spec): key for key, spec in config.family.weights.items()}
    named = []
    for weight in model.weights:
        key = keys[id(weight.spec)]
        name = ("" if weight.layer is None else f"blk.{weight.layer}.") + architecture.tensors[key]
        placed = architecture.place(
            name, key, _as_wanted(weight, key, architecture, config), config
        )
        named += [(name, part) for name, parts in placed.items() for part in parts]

    tensors = []
    for name, weights in group_weights(model, named).items():
        first, last = weights[0], weights[-1]
        halves = 1 if first.spec is last.spec else 2
        if halves == 2:
            weights.sort(key=lambda weight: (weight.expert, weight.spec.half))
        plain = first.spec.role in _ONLY_F32 or keys[id(first.spec)] in architecture.unquantized
        refusal = NEVER_QUANTIZED if plain else None
        tensors.append(TargetTensor(name, weights, first.expert is not None, refusal, halves))
    return tensors


def _as_wanted(weight: Weight, key: str, architecture: Architecture, config: ModelConfig) -> Weight:
    if key in architecture.paired:
        return weight.with_paired_rows(config.count("head_dim"))
    if key in architecture.shapes:
        spec = changed(weight.spec, shape=architecture.shapes[key])
        weight = changed(weight, shape=config.shape_of(spec, weight.layer))
    if key in architecture.tables:
        return changed(weight, formula=Formula(dtype="I32"))
    if key in architecture.decays:
        return changed(weight, formula=Formula(gain=-1, exponential=True))
    add = weight.add + (key in architecture.shifted)
    # Rounded to the source's dtype, 1 + weight would lose most of the weight's digits.
    return changed(weight, add=add, formula=Formula()) if add else weight
