from typing import Any

from streamq.models.family import FamilyLogic, ModelConfig, View, bad_setting

_LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "conv": "M",
    "full_attention": "*",
    "attention": "*",
    "moe": "E",
    "mlp": "-",
}
# In transformers these outrank the usual keys, and mlx-lm does not read them.
_OLDER_KEYS = {
    "mamba_conv_bias": "use_conv_bias",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_n_groups": "n_groups",
}
_PATTERN, _PREDICTION_PATTERN = "hybrid_override_pattern", "mtp_hybrid_override_pattern"


class Logic(FamilyLogic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        values |= {usual: values[older] for older, usual in _OLDER_KEYS.items() if older in values}
        listed = "layer_types" if values.get("layers_block_type") is None else "layers_block_type"
        values[_PATTERN] = _pattern(values, path, listed, _PATTERN)
        values["num_hidden_layers"] = len(values[_PATTERN])
        if values.get("num_nextn_predict_layers"):
            values[_PREDICTION_PATTERN] = _pattern(
                values, path, "mtp_layers_block_type", _PREDICTION_PATTERN, default="*E"
            )

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        if layer is None:
            return {}
        values, count = config.values, config.count
        if layer < config.layers:
            kind, ends = values[_PATTERN][layer], {}
        else:
            block = values[_PREDICTION_PATTERN]
            place = (layer - config.layers) % len(block)
            kind = block[place]
            ends = {"opens_prediction": place == 0, "closes_prediction": place == len(block) - 1}
        inner = count("mamba_num_heads") * count("mamba_head_dim")
        channels = inner + 2 * count("n_groups") * count("ssm_state_size")
        latent = kind == "E" and values.get("moe_latent_size") is not None
        return {
            "opens_prediction": False,
            "closes_prediction": False,
            **ends,
            "mamba": kind == "M",
            "attention": kind == "*",
            "mlp": kind == "-",
            "sparse": kind == "E",
            "latent": latent,
            "has_conv_bias": kind == "M" and values["use_conv_bias"],
            "has_mamba_bias": kind == "M" and values["use_bias"],
            "conv_channels": channels,
            "group_width": inner // count("n_groups"),
            "mamba_rows": inner + channels + count("mamba_num_heads"),
            "expert_inputs": count("moe_latent_size" if latent else "hidden_size"),
        }

    def prediction_layers(self, config: ModelConfig) -> int:
        """The config counts blocks, and the tensors' names count the layers within them."""
        if not config.values.get("num_nextn_predict_layers"):
            return 0
        return config.count("num_nextn_predict_layers") * len(config.values[_PREDICTION_PATTERN])

    def view(self, name: str, config: ModelConfig) -> View:
        return View((config.count("conv_channels"), 1, config.count("conv_kernel")))

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in values.items() if key != "rope_scaling"}  # No RoPE.
        return kept | {"mamba_proj_bias": values["use_bias"]}


def _pattern(
    values: dict[str, Any], path: str, listed: str, spelled: str, default: str | None = None
) -> str:
    """One letter for each layer. As in transformers, the list outranks the letters."""
    if (kinds := values.get(listed)) is not None:
        if not (kinds and isinstance(kinds, list) and all(str(k) in _LETTERS for k in kinds)):
            raise bad_setting(path, listed, kinds, f"a list of {', '.join(_LETTERS)}")
        return "".join(_LETTERS[kind] for kind in kinds)
    letters = values.get(spelled) or default
    if not isinstance(letters, str | list) or any(each not in [*"M*E-"] for each in letters):
        raise bad_setting(path, spelled, letters, "one of the letters M, *, E and - for each layer")
    return "".join(letters)
