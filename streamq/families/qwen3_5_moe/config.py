from typing import Any

from streamq.models.config import (
    FULL,
    LINEAR,
    layer_type,
    lift_rotary_share,
    regular_period,
    spell_out_layer_types,
)
from streamq.models.family import FamilyLogic, ModelConfig, View, bad_setting, beyond_mlx

# Loaders look for these outside text_config.
_OUTER_KEYS = ("dtype", "eos_token_id", "tie_word_embeddings", "torch_dtype")


class Logic(FamilyLogic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        interval = values.get("full_attention_interval", 4)
        if values.get("layer_types") is None and (type(interval) is not int or interval < 1):
            raise bad_setting(path, "full_attention_interval", interval, "a positive whole number")
        spell_out_layer_types(values, path, LINEAR, interval)
        lift_rotary_share(values)

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        full = layer_type(config.values, layer) == FULL
        keys = config.count("linear_num_key_heads") * config.count("linear_key_head_dim")
        values = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
        return {
            "full_attention": full,
            "full_attention_bias": full and config.values["attention_bias"],
            "conv_channels": 2 * keys + values,
        }

    def view(self, name: str, config: ModelConfig) -> View:
        return View((config.count("conv_channels"), 1, config.count("linear_conv_kernel_dim")))

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        """mlx-lm knows only the wrapper's model_type, and transformers needs that one nested."""
        text = values | {
            "model_type": "qwen3_5_moe_text",
            "full_attention_interval": _interval(values["layer_types"]),
            "norm_topk_prob": True,  # transformers always does, whatever this says.
            "rope_parameters": _rope_parameters(values),
        }
        for key in ("architectures", "rope_scaling", "rope_theta", "partial_rotary_factor"):
            text.pop(key, None)
        outer = {key: values[key] for key in _OUTER_KEYS if key in values}
        return outer | {"model_type": "qwen3_5_moe", "text_config": text}


def _interval(kinds: list[str]) -> int:
    """mlx-lm reads this in place of layer_types."""
    if not (interval := regular_period(kinds, LINEAR)):
        raise beyond_mlx("qwen3_5_moe", "layer_types that have no regular full attention")
    return interval


def _rope_parameters(values: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm reads the rope's settings nowhere else, and its defaults are not transformers'."""
    folded = values.get("rope_parameters") or {}
    return {
        **{key: value for key, value in folded.items() if key.startswith("mrope_")},
        **(values["rope_scaling"] or {"rope_type": "default"}),
        "rope_theta": values["rope_theta"],
        "partial_rotary_factor": values["partial_rotary_factor"],
    }
