"""A folder that `mlx_lm.load` takes as it is."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec.structs import replace as changed

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs.affine import Affine
from streamq.codecs.codec import Codec
from streamq.codecs.copy import COPY
from streamq.codecs.microscaled import Microscaled
from streamq.families.recognition import recognize
from streamq.models.family import ModelConfig
from streamq.models.roles import Role
from streamq.models.weights import Model, TargetTensor, Weight
from streamq.recipes.uniform import is_never_a_matrix
from streamq.targets.config_file import with_config, without_dropped_parts, without_source_path
from streamq.targets.mlx_config import departures, refuse_unloadable, spelled_for_mlx
from streamq.targets.mlx_runtimes import MLX_LM, MLX_VLM, MlxModel, for_runtime, wrapper_config
from streamq.targets.shards import shard
from streamq.targets.target import (
    SPARED_TOWER,
    Decision,
    Files,
    Request,
    SourceOptions,
    Target,
    group_weights,
    tower_tensors,
)

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")


class MlxTarget(Target):
    name = "mlx"
    copies_side_files = True
    keeps_towers = True
    spared = SPARED_TOWER
    runtimes: tuple[str, ...] = (MLX_LM, MLX_VLM)

    def read_model(self, checkpoint: Checkpoint, given: SourceOptions) -> Model:
        return for_runtime(recognize(checkpoint, given.family, self.name), given)

    def arrange(self, model: Model) -> list[TargetTensor]:
        # mlx-lm's own renaming leaves scales behind, so write the final, stacked names.
        config = config_of(model)
        refuse_unloadable(config)
        tower = model.tower if isinstance(model, MlxModel) else None
        prefix = model.prefix if isinstance(model, MlxModel) else config.family.mlx.prefix
        full_name = tower.mlx_text_name if tower else prefix.__add__
        named = ((full_name(config.name_of(w.spec.mlx_name, w.layer)), w) for w in model.weights)
        tensors = [
            TargetTensor(name, weights, weights[0].expert is not None, _refusal(config, weights[0]))
            for name, weights in group_weights(model, named).items()
        ]
        if tower and tower.needs_own_head and all(t.role is not Role.HEAD for t in tensors):
            table = next(tensor for tensor in tensors if tensor.role is Role.EMBEDDING)
            copy = changed(table.weights[0], twin=None, is_copy=True)
            tensors.append(TargetTensor(full_name("lm_head.weight"), [copy], same_as=table.name))
        seeing = {name: [weight] for name, weight in tower.mlx.items()} if tower else {}
        return tensors + tower_tensors(seeing, "it is no linear layer")

    def codec_group(self, tensor: TargetTensor) -> str | None:
        if tensor.weights[0].spec.mlx_module:
            return _module_in_runtime(tensor)
        return (tensor.same_as or tensor.name) if tensor.role is Role.EMBEDDING else None

    def has_tower(self, model: Model) -> bool:
        return isinstance(model, MlxModel) and bool(model.tower)

    def with_literal_config(self, model: Model) -> Model | None:
        config = config_of(model)
        literal = config.literal()
        return None if spelled_for_mlx(config) == literal.stated else replace(model, config=literal)

    def holds(self, codec: Codec) -> bool:
        return codec == COPY or _parameters(codec) is not None

    def files(self, model: Model, decisions: Sequence[Decision], request: Request) -> Files:
        files = shard(
            decisions, _part_name, request.shard_size, {"format": "mlx", "streamq": request.note}
        )
        return with_config(files, dict(sorted(self.config_values(model, decisions).items())))

    def config_values(self, model: Model, decisions: Sequence[Decision]) -> dict[str, Any]:
        config = config_of(model)
        values = without_source_path(spelled_for_mlx(config))
        values = config.family.logic.mlx_config(without_dropped_parts(values, model))
        if isinstance(model, MlxModel) and model.tower:
            values = wrapper_config(model.tower, values)
        if block := _quantization_block(decisions):
            values["quantization"] = values["quantization_config"] = block
        return values

    def warnings(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        found = list(departures(config_of(model)))
        if not any(name in model.checkpoint.side_files for name in _TOKENIZERS):
            found.append("The source has no tokenizer files; mlx_lm.load needs them in the output.")
        return found

    def doubts(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        return model.tower.warnings if isinstance(model, MlxModel) and model.tower else []

    def runtime_notes(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        runtime = (
            model.runtime if isinstance(model, MlxModel) else config_of(model).family.mlx.runtime
        )
        return [] if runtime.startswith("mlx-lm") else [f"It runs in {runtime}, not in mlx-lm."]

    def notes(self, decisions: Sequence[Decision], request: Request) -> list[str]:
        ragged = [
            d.tensor for d in decisions if d.codec.name == "nvfp4" and d.tensor.shape[-1] % 32
        ]
        return [
            f"{len(ragged):,} nvfp4 tensor(s), such as {first.name}, have rows that 32 does not "
            "divide. Older MLX multiplies those wrongly on a Mac's GPU; use 0.32.5 or later."
            for first in ragged[:1]
        ]


def config_of(model: Model) -> ModelConfig:
    assert model.config
    return model.config


def _refusal(config: ModelConfig, weight: Weight) -> str | None:
    if weight.spec.raw or is_never_a_matrix(weight.spec.role):
        return f"{config.family.mlx.runtime} has no quantized form of it"
    return None


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def _module_in_runtime(tensor: TargetTensor) -> str:
    spec, layer = tensor.weights[0].spec, tensor.weights[0].layer
    if not spec.mlx_module:
        return module_of(tensor.name)
    prefix = tensor.name.removesuffix(spec.mlx_name.format(layer=layer))
    return prefix + spec.mlx_module.format(layer=layer)


def _part_name(name: str, suffix: str) -> str:
    return f"{module_of(name)}.{suffix}"


def _parameters(codec: Codec) -> dict[str, object] | None:
    if isinstance(codec, Affine):
        return {"group_size": codec.block, "bits": codec.bits, "mode": "affine"}
    if isinstance(codec, Microscaled):
        return {"group_size": codec.block, "bits": codec.bits, "mode": codec.name}
    return None


def commonest_codec(decisions: Sequence[Decision]) -> Codec | None:
    counts = Counter(decision.codec for decision in decisions if _parameters(decision.codec))
    return counts.most_common(1)[0][0] if counts else None


def _quantization_block(decisions: Sequence[Decision]) -> dict[str, object] | None:
    """The commonest codec, then every module that deviates: older loaders infer nothing."""
    if (usual := commonest_codec(decisions)) is None:
        return None
    deviations = {
        _module_in_runtime(decision.tensor): _parameters(decision.codec) or False
        for decision in decisions
        if decision.codec != usual
        and len(decision.tensor.shape) > 1
        and not decision.tensor.refusal
    }
    return {**(_parameters(usual) or {}), **deviations}
