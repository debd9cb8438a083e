"""A recognized model in llama.cpp's tensors and keys, apart from its tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec.structs import replace as changed

from streamq.checkpoints.cuts import Formula
from streamq.checkpoints.gguf import ARCHITECTURE
from streamq.checkpoints.packings.derived import Product, SideBySide
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.containers.dtypes import Floats
from streamq.containers.gguf_values import Value, ValueType, array, string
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
from streamq.models.weights import Model, TargetTensor, Weight, read_stored
from streamq.targets.target import group_weights

NEVER_QUANTIZED = "llama.cpp never quantizes it"
_ONLY_F32 = (Role.ROUTER, Role.NORM, Role.BIAS, Role.PARAMETER)


@dataclass(frozen=True)
class ArrangedModel(GgufModel):
    """With all that its file is to hold."""

    tensors: list[TargetTensor] = field(default_factory=list)
    computed: dict[str, Floats] = field(default_factory=dict)  # Tensors that come from the config.
    tower_metadata: dict[str, Value] = field(default_factory=dict)
    sampling: dict[str, Value] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    embedded_files: set[str] = field(default_factory=set)


def convert(model: Model) -> ArrangedModel:
    architecture, config = architecture_of(model), model.config
    assert config
    refuse_unrunnable(config, architecture)  # It has no names for such a model's weights.
    model, constants = _without_constants(model, architecture)
    tensors = arrange(model, architecture)
    blocks = 1 + max(layer_of(tensor.name) or 0 for tensor in tensors)
    hparams = hyperparameters(config, architecture, blocks - config.layers)
    keys = hparams.keys | constants
    metadata = {f"{hparams.architecture}.{key}": value for key, value in keys.items()}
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
    keys = {id(spec): key for key, spec in config.specs.items()}
    named = []
    for weight in _combined(model.weights, config, architecture):
        key = keys[id(weight.spec)]
        name = architecture.tensors[key.partition(" ")[0]]  # Numbered weights are one tensor.
        name = ("" if weight.layer is None else f"blk.{weight.layer}.") + name
        placed = architecture.place(
            name, key, _as_wanted(weight, key, architecture, config), config
        )
        named += [(name, part) for name, parts in placed.items() for part in parts]

    tensors = []
    for name, weights in group_weights(model, named).items():
        first, last = weights[0], weights[-1]
        halves = 1 if first.spec is last.spec or first.expert is None else 2
        if halves == 2:
            weights.sort(key=lambda weight: (weight.expert, weight.spec.half))
        plain = first.spec.role in _ONLY_F32 or keys[id(first.spec)] in architecture.unquantized
        refusal = NEVER_QUANTIZED if plain else None
        tensors.append(TargetTensor(name, weights, first.expert is not None, refusal, halves))
    return tensors


def _without_constants(model: Model, architecture: Architecture) -> tuple[Model, dict[str, Value]]:
    """llama.cpp reads these from its keys, so the plan reads their few values from the source."""
    assert model.config
    keys = {id(model.config.specs[own]): key for own, key in architecture.constants.items()}
    folder, constants, dropped = model.checkpoint.source.folder, {}, dict(model.dropped)
    for weight in (weight for weight in model.weights if id(weight.spec) in keys):
        stored = weight.stored
        if stored.dtype != "I64":
            raise InputError(
                f"{folder.locate(stored.file)}: {stored.name} is {stored.dtype}, not I64, and so "
                "has lost digits. Start from the model as it was published."
            )
        numbers = read_stored(folder, weight).view("<u8").tolist()
        constants[keys[id(weight.spec)]] = array(ValueType.U64, numbers)
        dropped[stored.name] = "held in the metadata, where llama.cpp reads it"
    weights = [weight for weight in model.weights if id(weight.spec) not in keys]
    return replace(model, weights=weights, dropped=dropped), constants


def _combined(weights: list[Weight], config: ModelConfig, own: Architecture) -> Iterator[Weight]:
    """With one weight for each pair of which llama.cpp wants one tensor."""
    specs, pairs = config.specs, own.products | own.side_by_side
    keys = {id(specs[key]): key for pair in pairs.items() for key in pair}
    found = {(keys[id(w.spec)], w.layer): w for w in weights if id(w.spec) in keys}
    for weight in weights:
        if (key := keys.get(id(weight.spec))) is None:
            yield weight
        elif key in pairs:
            parts = weight.stored, found[pairs[key], weight.layer].stored
            if packed := next((part for part in parts if isinstance(part, PackedTensor)), None):
                raise InputError(
                    f"{packed.name} is quantized, and llama.cpp wants it joined with another "
                    "tensor. Run `streamq dequantize` first."
                )
            if key in own.products:
                stored = Product().of(weight.shape, *parts)
            else:
                stored = SideBySide().of((weight.shape[0], 2 * weight.shape[1]), *parts)
            yield changed(weight, stored=stored, shape=stored.shape)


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
