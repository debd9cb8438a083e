"""The logic that goes with delta_attention.family.toml."""

from typing import Any

from streamq.families.gguf_metadata import Hyperparameters
from streamq.models.family import ModelConfig, bad_setting

MIXER = "linear_attn_config"
LOWER_BOUND = "linear_lower_bound"
_MAKERS_KEYS = {
    "gate_lower_bound": LOWER_BOUND,
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}


def lift_mixer_settings(values: dict[str, Any], path: str) -> dict[str, Any]:
    """Returns them as the maker has them."""
    own = values.get(MIXER) or {}
    if not isinstance(own, dict):
        raise bad_setting(path, MIXER, own, "an object")
    values |= {ours: own[theirs] for theirs, ours in _MAKERS_KEYS.items() if theirs in own}
    return own


def lower_bound(config: ModelConfig) -> float:
    """Of the logarithm of a decay. Zero is none."""
    return config.real(LOWER_BOUND, default=0, signed=True)


def describe_mixers(hparams: Hyperparameters) -> None:
    config = hparams.config
    if config.count("linear_num_heads") != config.count("num_attention_heads"):
        raise hparams.refusal("other numbers of heads in its two kinds of attention")
    layers = (config.at(layer).values["recurrent"] for layer in range(hparams.blocks))
    hparams.put_by_layer("attention.head_count_kv", [int(not own) for own in layers])
    hparams.put_count("attention.key_length", config.at(None).count("latent_and_rope_dim"))
    hparams.put_count("attention.key_length_mla", config.at(None).count("query_head_dim"))
    if bound := lower_bound(config):
        hparams.put_real("kda.gate_lower_bound", bound)
