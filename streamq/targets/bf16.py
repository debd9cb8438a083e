"""A quantized source, decoded, under the names and in the layout that transformers loads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec.structs import replace as changed

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.errors import InputError
from streamq.families.leftovers import without_leftovers
from streamq.families.quirks import SHIFTED_MARK
from streamq.families.recognition import recognize, refuse_non_model, shortfalls
from streamq.families.registry import family_in
from streamq.models.config import text_model
from streamq.models.family import ModelConfig
from streamq.models.weights import Model, TargetTensor, Weight, as_plain_tensors
from streamq.targets.config_file import (
    as_bfloat16,
    with_config,
    without_dropped_parts,
    without_source_path,
)
from streamq.targets.shards import shard
from streamq.targets.target import Decision, Files, Request, SourceOptions, Target, group_weights

_PLAIN = "--to bf16 holds no quantized tensors"


class Bf16Target(Target):
    name = "bf16"
    copies_side_files = True
    quantizes = False

    def read_model(self, checkpoint: Checkpoint, given: SourceOptions) -> Model:
        checkpoint = without_leftovers(checkpoint, with_base_prefix=not checkpoint.is_mlx)
        refuse_non_model(checkpoint)
        # Only an MLX folder needs its family, to undo mlx-lm's names and layout.
        if not checkpoint.is_mlx:
            return as_plain_tensors(checkpoint)
        model_type = text_model(checkpoint.config or {}).get("model_type")
        if checkpoint.config and given.family is None and family_in(checkpoint.config) is None:
            raise InputError(
                f"{checkpoint.source.locate()} is an MLX folder of {model_type!r:.60}, a family "
                "that streamq does not know, so it cannot undo mlx-lm's names, stacking and "
                "shifted norms. Describe the family with --family, or start from the checkpoint "
                "that this folder was made from."
            )
        return recognize(checkpoint, given.family)

    def arrange(self, model: Model) -> list[TargetTensor]:
        if model.config:
            groups = group_weights(model, _from_mlx(model, model.config))
            return [_joined(name, weights) for name, weights in groups.items()]
        return [as_named(w) for w in sorted(model.weights, key=lambda w: w.stored.name)]

    def files(self, model: Model, decisions: Sequence[Decision], request: Request) -> Files:
        files = shard(
            decisions, "{}.{}".format, request.shard_size, {"format": "pt", "streamq": request.note}
        )
        if (config := model.checkpoint.config) is None:
            return files
        config = without_source_path(config)
        config.pop(SHIFTED_MARK, None)
        if model.config and _has_tower(model) and not model.config.is_literal:
            config = text_model(config)  # The wrapper's class would look for the tower.
            config.pop("architectures", None)
        if model.config:
            config = without_dropped_parts(config, model)
        if any(weight.is_quantized for weight in model.weights):
            config = as_bfloat16(config)
        return with_config(files, config)

    def with_literal_config(self, model: Model) -> Model | None:
        if model.config and _has_tower(model):
            return replace(model, config=replace(model.config, is_literal=True))
        return None

    def warnings(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        return [] if model.config else list(shortfalls(model.checkpoint))


def as_named(weight: Weight, refusal: str = _PLAIN) -> TargetTensor:
    name = weight.stored.name
    if not (isinstance(weight.stored, PackedTensor) and name.endswith("_blocks")):
        return TargetTensor(name, [weight], refusal=refusal)
    # transformers packs each expert in `_blocks` as [out, in], and unpacks it as [in, out].
    *outer, rows, columns = weight.shape
    experts = [
        changed(weight, shape=(columns, rows), start=number * rows * columns, strides=(1, columns))
        for number in range(math.prod(outer))
    ]
    return TargetTensor(name.removesuffix("_blocks"), experts, bool(outer), refusal)


def _has_tower(model: Model) -> bool:
    return "vision_config" in (model.checkpoint.config or {})


def _from_mlx(model: Model, config: ModelConfig) -> Iterator[tuple[str, Weight]]:
    for weight in model.weights:
        spec = weight.spec
        view = config.family.logic.view(spec.view, config.at(weight.layer)) if spec.view else None
        reshaped = view is None or (
            view.strides is None and math.prod(view.stored_shape) == math.prod(weight.shape)
        )
        if not reshaped or spec.interleaved or spec.transposed:
            raise InputError(
                f"{model.checkpoint.source.locate()}: {weight.stored.name} is a rearranged part "
                f"of a tensor that streamq cannot put together again for {config.family.name}. "
                "Dequantize the checkpoint that this MLX folder was made from."
            )
        name = config.name_of((spec.names + spec.fused)[0], weight.layer, weight.expert)
        shape = view.stored_shape if view else weight.shape
        yield name, changed(weight, shape=shape, add=weight.add - spec.add)


def _joined(name: str, weights: list[Weight]) -> TargetTensor:
    spec = weights[0].spec
    if spec.names:
        return TargetTensor(name, weights, refusal=_PLAIN)
    weights.sort(key=lambda weight: (weight.expert, weight.spec.half))
    return TargetTensor(name, weights, True, _PLAIN, halves=1 if spec.half is None else 2)
