"""A folder that `mlx_lm.load` takes as it is."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from streamq.codecs.affine import Affine
from streamq.codecs.codec import Codec
from streamq.codecs.microscaled import Microscaled
from streamq.errors import InputError
from streamq.models.checkpoint import Checkpoint
from streamq.models.config import ModelConfig
from streamq.models.recognition import recognize
from streamq.models.roles import Role
from streamq.models.side_files import CONFIG
from streamq.models.weights import Model, Weight
from streamq.targets.shards import shard
from streamq.targets.target import Decision, Files, Target, TargetTensor

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")


class MlxTarget(Target):
    name = "mlx"
    copies_side_files = True
    keeps_prediction_layers = False

    def read_model(self, checkpoint: Checkpoint, family_text: str | None = None) -> Model:
        return recognize(checkpoint, family_text, self.keeps_prediction_layers)

    def arrange(self, model: Model) -> list[TargetTensor]:
        # mlx-lm's own renaming leaves scales behind, so write the final, stacked names.
        config = _config_of(model)
        _refuse_unloadable(config)
        groups: dict[str, list[Weight]] = {}
        for weight in model.weights:
            name = config.family.mlx.prefix + config.name_of(weight.spec.mlx_name, weight.layer)
            groups.setdefault(name, []).append(weight)
        for name, weights in groups.items():
            if odd := [w.stored for w in weights if w.stored.dtype != weights[0].stored.dtype]:
                raise InputError(
                    f"{model.checkpoint.source.folder.locate(odd[0].file)}: {odd[0].name} is "
                    f"{odd[0].dtype}, but is stacked in {name} with experts that are "
                    f"{weights[0].stored.dtype}. Save the model in one dtype."
                )
        return [
            TargetTensor(name, weights, weights[0].expert is not None, _refusal(config, weights[0]))
            for name, weights in groups.items()
        ]

    def files(
        self, model: Model, decisions: Sequence[Decision], shard_size: int, note: str
    ) -> Files:
        files = shard(decisions, _part_name, shard_size, {"format": "mlx", "streamq": note})
        config = dict(_config_of(model).values)
        config.pop("_name_or_path", None)  # Often a private path, and never this model's.
        layers = _config_of(model).layers
        if "num_nextn_predict_layers" in config and all(
            (w.layer or 0) < layers for w in model.weights
        ):
            config["num_nextn_predict_layers"] = 0
        config = _config_of(model).family.logic.mlx_config(config)
        if block := _quantization_block(decisions):
            config["quantization"] = config["quantization_config"] = block
        text = json.dumps(dict(sorted(config.items())), indent=2) + "\n"
        return replace(files, generated={**files.generated, CONFIG: text.encode()})

    def departures(self, model: Model) -> list[str]:
        config = _config_of(model)
        ignored = _other_than(config, config.family.mlx.assumes)
        scaling = config.values["rope_scaling"] or {}
        if scaling.get("attention_factor") is not None or scaling.get("truncate") is False:
            ignored.append("attention_factor and truncate in rope_scaling")
        found = [
            f"{config.family.mlx.runtime} ignores {setting} for {config.family.name}, so its results can differ "
            "from the source's."
            for setting in ignored
        ]
        if not any(name in model.checkpoint.side_files for name in _TOKENIZERS):
            found.append("The source has no tokenizer files; mlx_lm.load needs them in the output.")
        return found


def _config_of(model: Model) -> ModelConfig:
    assert model.config
    return model.config


def _refusal(config: ModelConfig, weight: Weight) -> str | None:
    if weight.spec.raw or weight.spec.role in (Role.NORM, Role.BIAS, Role.PARAMETER):
        return f"{config.family.mlx.runtime} has no quantized form of it"
    return None


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def _part_name(name: str, suffix: str) -> str:
    return f"{_module(name)}.{suffix}"


def _other_than(config: ModelConfig, expected: dict[str, Any]) -> list[str]:
    return [
        f"{key} = {config.values[key]}"
        for key, value in expected.items()
        if (config.values.get(key) or False) != value
    ]


def _refuse_unloadable(config: ModelConfig) -> None:
    limits = config.family.mlx
    settings = _other_than(config, limits.requires)
    if limits.derives_head_dim:
        derived = config.count("hidden_size") // config.count("num_attention_heads")
        settings += _other_than(config, {"head_dim": derived})
    if settings:
        raise InputError(
            f"{config.path}: {config.family.mlx.runtime} cannot load {config.family.name} with "
            f"{' and '.join(settings)}. Choose another target with --to."
        )


def _parameters(codec: Codec) -> dict[str, object] | None:
    if isinstance(codec, Affine):
        return {"group_size": codec.block, "bits": codec.bits, "mode": "affine"}
    if isinstance(codec, Microscaled):
        return {"group_size": codec.block, "bits": codec.bits, "mode": codec.name}
    return None


def _quantization_block(decisions: Sequence[Decision]) -> dict[str, object] | None:
    """The commonest codec, then every module that deviates: older loaders infer nothing."""
    counts = Counter(decision.codec for decision in decisions if _parameters(decision.codec))
    if not counts:
        return None
    usual = counts.most_common(1)[0][0]
    deviations = {
        _module(decision.tensor.name): _parameters(decision.codec) or False
        for decision in decisions
        if decision.codec != usual
        and len(decision.tensor.shape) > 1
        and not decision.tensor.refusal
    }
    return {**(_parameters(usual) or {}), **deviations}
