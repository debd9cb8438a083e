"""The logic that goes with linear_attention.family.toml."""

from typing import Any

from streamq.models.config import (
    LINEAR,
    as_wrapper,
    layer_type,
    lift_rotary_share,
    regular_period,
    spell_out_layer_types,
)
from streamq.models.family import FamilyLogic, ModelConfig, View, bad_setting, beyond_mlx


class LinearAttention(FamilyLogic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        interval = values.get("full_attention_interval", 4)
        if values.get("layer_types") is None and (type(interval) is not int or interval < 1):
            raise bad_setting(path, "full_attention_interval", interval, "a positive whole number")
        spell_out_layer_types(values, path, LINEAR, interval)
        lift_rotary_share(values)

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        full = layer is not None and layer_type(config.values, layer) != LINEAR
        keys = config.count("linear_num_key_heads") * config.count("linear_key_head_dim")
        values = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
        return {
            "full_attention": full,
            "full_attention_bias": full and config.values["attention_bias"],
            "conv_channels": 2 * keys + values,
        }

    def view(self, name: str, config: ModelConfig) -> View:
        return View((config.count("conv_channels"), 1, config.count("linear_conv_kernel_dim")))

    def prediction_layers(self, config: ModelConfig) -> int:
        return 1  # Some configs do not mention it, and no checkpoint has more.


def wrapped_for_mlx(model_type: str, values: dict[str, Any], **changes: object) -> dict[str, Any]:
    """mlx-lm knows only the wrapper's model_type, and transformers needs that one nested."""
    text = values | {
        "model_type": f"{model_type}_text",
        "full_attention_interval": attention_interval(model_type, values),
        **changes,
        "rope_parameters": _rope_parameters(values),
    }
    for key in ("rope_scaling", "rope_theta", "partial_rotary_factor"):
        text.pop(key, None)
    return as_wrapper(model_type, text)


def attention_interval(model_type: str, values: dict[str, Any]) -> int:
    """mlx-lm reads this in place of layer_types."""
    if not (interval := regular_period(values["layer_types"], LINEAR)):
        raise beyond_mlx(model_type, "layer_types that have no regular full attention")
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
