"""Brings what transformers saves into the published spelling, which alone mlx-lm reads."""

from typing import Any

from streamq.models.config import (
    FULL,
    SLIDING,
    is_by_layer_type,
    layer_count,
    per_layer,
    rope_kind,
    stated_prediction_layers,
    text_model,
)
from streamq.models.family import FamilyLogic, ModelConfig, bad_setting

_OTHER = "attention_other_setting"
_PUBLISHED_KEYS = {
    "n_routed_experts": "moe_num_experts",
    "num_experts_per_tok": "moe_top_k",
    "num_key_value_heads": "num_attention_groups",
    "num_local_experts": "moe_num_experts",
    "share_expert_dims": "share_expert_dim",
}


class Logic(FamilyLogic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        # Whatever a config says, every implementation computes SiLU.
        values |= {"model_type": "step3p5", "hidden_act": "silu"}
        for other, published in _PUBLISHED_KEYS.items():
            if (value := values.pop(other, None)) is not None and values.get(published) is None:
                values[published] = value
        if values.get("query_pre_attn_scalar") == (values.get("head_dim") or 128):
            del values["query_pre_attn_scalar"]
        kinds = per_layer(values, path, "layer_types", (FULL, SLIDING))
        values["layer_types"] = kinds or [FULL] * layer_count(values, path)
        # To mlx-lm an empty list means every layer but the first, so name one that is not there.
        sparse = _sparse_layers(values, path) or [layer_count(values, path)]
        values["moe_layers_enum"] = ",".join(map(str, sparse))
        _spell_sliding_heads(values, path)
        _spell_rope(values, path)
        for key in ("swiglu_limits", "swiglu_limits_shared"):
            if isinstance(values.get(key), list):
                values[key] = [limit or 0.0 for limit in values[key]] or None
        for key in ("partial_rotary_factors", "swiglu_limits", "swiglu_limits_shared"):
            values[key] = per_layer(values, path, key)
        if isinstance(values.get("rope_theta"), list):
            values["rope_theta"] = per_layer(values, path, "rope_theta")

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        if layer is None:
            return {}
        values = config.values
        kinds = values["layer_types"]
        if layer >= config.layers:  # `respell` has cut the entries of the prediction layers.
            kinds = text_model(config.whole).get("layer_types") or []
        slides = kinds[layer : layer + 1] == [SLIDING]
        is_sparse = layer < config.layers and str(layer) in values["moe_layers_enum"].split(",")
        return _heads(values, slides) | {"slides": slides, "sparse": is_sparse}

    def prediction_layers(self, config: ModelConfig) -> int:
        return stated_prediction_layers(config)

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        # Lists for prediction layers that are gone would stop transformers from reading it.
        kept = {key: value for key, value in values.items() if not key.startswith("mtp_")}
        return kept | {
            _OTHER: values[_OTHER] | _heads(values, sliding=True),
            "num_key_value_heads": values["num_attention_groups"],
        }


def _heads(values: dict[str, Any], sliding: bool) -> dict[str, Any]:
    own = values | values[_OTHER] if sliding else values
    return {key: own[key] for key in ("num_attention_heads", "num_attention_groups")}


def _sparse_layers(values: dict[str, Any], path: str) -> list[int]:
    layers = range(layer_count(values, path))
    kinds = per_layer(values, path, "mlp_layer_types", ("dense", "sparse"))
    if kinds:
        values["mlp_layer_types"] = kinds
        return [layer for layer in layers if kinds[layer] == "sparse"]
    if (listed := values.get("moe_layers_enum")) is not None:
        entries = listed if isinstance(listed, list) else str(listed).split(",")
        numbers = {str(entry).strip() for entry in entries} - {""}
        if not all(number.isdecimal() for number in numbers):
            raise bad_setting(path, "moe_layers_enum", listed, "layer numbers, separated by commas")
        return [layer for layer in layers if str(layer) in numbers]
    flags = per_layer(values, path, "moe_layer_freq", (0, 1))
    return [layer for layer in layers if (flags[layer] if flags else layer >= 3)]


def _spell_sliding_heads(values: dict[str, Any], path: str) -> None:
    other = values.get(_OTHER) or {}
    if not isinstance(other, dict):
        raise bad_setting(path, _OTHER, other, "an object")
    heads = values.get("num_sliding_attention_heads")
    values[_OTHER] = other if heads is None else other | {"num_attention_heads": heads}


def _spell_rope(values: dict[str, Any], path: str) -> None:
    kinds, folded = values["layer_types"], values.get("rope_parameters")
    if not is_by_layer_type(folded):
        values.setdefault("yarn_only_types", [FULL])  # As in transformers.
        return
    if not all(isinstance(folded.get(kind), dict) for kind in kinds):
        raise bad_setting(path, "rope_parameters", folded, "an object for each of layer_types")
    own = {kind: dict(folded[kind]) for kind in sorted(set(kinds))}
    thetas = {kind: each.pop("rope_theta", 10000.0) for kind, each in own.items()}
    shares = {kind: each.pop("partial_rotary_factor", 1.0) for kind, each in own.items()}
    scaled = {kind: each for kind, each in own.items() if rope_kind(each) != "default"}
    scaling = next(iter(scaled.values()), None)
    if any(each != scaling for each in scaled.values()):
        raise bad_setting(path, "rope_parameters", folded, "scaled alike in the layers that are")
    del values["rope_parameters"]
    values |= {
        "rope_theta": [thetas[kind] for kind in kinds],
        "partial_rotary_factors": [shares[kind] for kind in kinds],
        "rope_scaling": scaling,
        "yarn_only_types": list(scaled),
    }
