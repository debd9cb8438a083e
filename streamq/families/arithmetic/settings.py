"""What a layer computes beyond its weights, from each family's own spelling of its config."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from streamq.models.family import ModelConfig, bad_setting

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "relu2": "relu2",
}
_SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
_LARGEST = 1e30


@dataclass(frozen=True)
class Settings:
    vocabulary: int
    first_token: int | None
    epsilon: float
    activation: str
    heads: int
    head_size: int
    theta: float
    rotary: int  # How many of a head's channels the rope spans,
    turning: int  # and how many of those it turns.
    adjacent_pairs: bool = False
    attention_scale: float | None = None
    yarn_factor: float = 1.0
    attention_kind: str = ""  # Where later layers borrow the keys of their own kind.
    mixer_groups: int = 1  # The heads of keys in a recurrent layer.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    routed: int = 0
    scoring: str = "softmax"
    normalizes_scores: bool = True
    routed_scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    expert_limit: float = 0.0  # Of activations. Zero is no limit.
    mlp_limit: float = 0.0
    limits_gate_early: bool = False  # Before the activation function, not after it.


def settings_of(model_type: str, config: ModelConfig, layer: int) -> Settings:
    """Raises InputError for values that no runtime could run."""
    own = config.at(layer)
    settings = _FAMILIES[model_type](own, layer)
    if own.values["sparse"]:
        experts, groups = config.experts, settings.groups
        _require(own, "experts per token", 0 < settings.routed <= experts)
        _require(own, "n_group", experts % groups == 0 and settings.kept_groups <= groups)
    _require(own, "rope", settings.turning <= settings.rotary <= settings.head_size)
    _require(own, "rope_theta", settings.theta >= 1)
    return settings


def is_known(model_type: str) -> bool:
    return model_type in _FAMILIES


def _require(config: ModelConfig, key: str, holds: bool) -> None:
    if not holds:
        raise bad_setting(config.path, key, config.values.get(key), "a value that fits the model")


def _number(config: ModelConfig, key: str, default: float, layer: int = 0) -> float:
    value: Any = config.values.get(key)
    is_per_layer = isinstance(value, list) and layer < len(value)
    return _checked(config, key, value[layer] if is_per_layer else value, default)


def _checked(config: ModelConfig, key: str, value: Any, default: float) -> float:
    _require(config, key, value is None or (type(value) in (int, float) and 0 <= value < _LARGEST))
    return default if value is None else float(value)


def _activation(config: ModelConfig, key: str) -> str:
    name = str(config.values.get(key))
    _require(config, key, name in _ACTIVATIONS)
    return _ACTIVATIONS[name]


def _decoder(
    config: ModelConfig, layer: int, activation: str = "hidden_act", kv: str = "num_key_value_heads"
) -> Settings:
    values, heads, size = (
        config.values,
        config.count("num_attention_heads"),
        config.count("head_dim"),
    )
    _require(config, kv, heads % config.count(kv) == 0)
    rotary = int(size * _number(config, "partial_rotary_factor", 1))
    vocabulary, first = config.count("vocab_size"), values.get("bos_token_id")
    # A scaled rope differs only in its slow pairs, which barely turn among so few probes.
    scaling = values.get("rope_scaling") or {}
    is_yarn = scaling.get("rope_type", scaling.get("type")) == "yarn"
    return Settings(
        vocabulary=vocabulary,
        first_token=first if type(first) is int and 0 <= first < vocabulary else None,
        epsilon=_number(config, "rms_norm_eps", 1e-6),
        activation=_activation(config, activation),
        heads=heads,
        head_size=size,
        theta=_number(config, "rope_theta", 1e4, layer),
        rotary=rotary,
        turning=rotary,
        yarn_factor=max(1, _checked(config, "factor", scaling.get("factor"), 1)) if is_yarn else 1,
        routed=int(_number(config, "num_experts_per_tok", 0)),
    )


def _granite(config: ModelConfig, layer: int) -> Settings:
    return replace(
        _decoder(config, layer),
        attention_scale=_number(config, "attention_multiplier", 1),
        embedding_scale=_number(config, "embedding_multiplier", 1),
        residual_scale=_number(config, "residual_multiplier", 1),
    )


def _qwen3_moe(config: ModelConfig, layer: int) -> Settings:
    return replace(_decoder(config, layer), normalizes_scores=bool(config.values["norm_topk_prob"]))


def _sigmoid_routing(config: ModelConfig, layer: int, activation: str = "hidden_act") -> Settings:
    scoring = config.values.get("scoring_func", "sigmoid")
    _require(config, "scoring_func", scoring in _SCORINGS)
    return replace(
        _decoder(config, layer, activation),
        scoring=scoring,
        normalizes_scores=bool(config.values.get("norm_topk_prob", True)),
        routed_scale=_number(config, "routed_scaling_factor", 1),
        groups=int(_number(config, "n_group", 1)) or 1,
        kept_groups=int(_number(config, "topk_group", 1)) or 1,
    )


def _deepseek_v3(config: ModelConfig, layer: int) -> Settings:
    rotary = config.count("qk_rope_head_dim")
    return replace(
        _sigmoid_routing(config, layer),
        head_size=config.count("query_head_dim"),
        rotary=rotary,
        turning=rotary,
        adjacent_pairs=config.values["rope_interleave"],
    )


def _gpt_oss(config: ModelConfig, layer: int) -> Settings:
    limit = _number(config, "swiglu_limit", 7)
    return replace(
        _decoder(config, layer), activation="gpt_oss", expert_limit=limit, limits_gate_early=True
    )


def _step3p5(config: ModelConfig, layer: int) -> Settings:
    usual = _decoder(config, layer, kv="num_attention_groups")
    rotary = int(usual.head_size * _number(config, "partial_rotary_factors", 1, layer))
    return replace(
        usual,
        rotary=rotary,
        turning=rotary,
        routed=config.count("moe_top_k"),
        scoring="sigmoid" if config.values["moe_router_activation"] == "sigmoid" else "softmax",
        normalizes_scores=bool(config.values["norm_expert_weight"]),
        routed_scale=_number(config, "moe_router_scaling_factor", 1),
        expert_limit=_number(config, "swiglu_limits", 0, layer),
        mlp_limit=_number(config, "swiglu_limits_shared", 0, layer),
    )


def _deepseek_v4(config: ModelConfig, layer: int) -> Settings:
    rotary, limit = config.count("qk_rope_head_dim"), _number(config, "swiglu_limit", 0)
    outputs = config.count("num_attention_heads") * config.count("head_dim")
    _require(config, "o_groups", outputs % config.count("o_groups") == 0)
    theta = "compress_rope_theta" if config.values["compressed"] else "rope_theta"
    return replace(
        _sigmoid_routing(config, layer),
        theta=_number(config, theta, 1e4),
        rotary=rotary,
        turning=rotary,
        adjacent_pairs=True,
        yarn_factor=1,
        normalizes_scores=True,
        groups=1,
        kept_groups=1,
        expert_limit=limit,
        mlp_limit=limit,
        limits_gate_early=True,
    )


def _gemma4(config: ModelConfig, layer: int) -> Settings:
    usual, kind = _decoder(config, layer, "hidden_activation"), config.values["layer_types"][layer]
    rope = config.values["rope_parameters"][kind]
    share = _checked(config, "rope_parameters", rope.get("partial_rotary_factor"), 1)
    return replace(
        usual,
        theta=_checked(config, "rope_parameters", rope["rope_theta"], 1e4),
        rotary=usual.head_size,
        turning=int(usual.head_size * share),
        attention_scale=1,
        attention_kind=kind,
        embedding_scale=math.sqrt(config.count("hidden_size")),
        routed=int(_number(config, "top_k_experts", 0)),
    )


def _mixer_groups(config: ModelConfig, groups: str, heads: str) -> int:
    _require(config, groups, config.count(heads) % config.count(groups) == 0)
    return config.count(groups)


def _nemotron_h(config: ModelConfig, layer: int) -> Settings:
    return replace(
        _sigmoid_routing(config, layer, "mlp_hidden_act"),
        epsilon=_number(config, "layer_norm_epsilon", 1e-5),
        rotary=0,
        turning=0,
        mixer_groups=_mixer_groups(config, "n_groups", "mamba_num_heads"),
    )


def _qwen3_5_moe(config: ModelConfig, layer: int) -> Settings:
    groups = _mixer_groups(config, "linear_num_key_heads", "linear_num_value_heads")
    return replace(_decoder(config, layer), mixer_groups=groups)


_FAMILIES: dict[str, Callable[[ModelConfig, int], Settings]] = {
    "deepseek_v3": _deepseek_v3,
    "deepseek_v4": _deepseek_v4,
    "gemma4": _gemma4,
    "glm4_moe": _sigmoid_routing,
    "gpt_oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite,
    "llama": _decoder,
    "ministral": _decoder,
    "mistral": _decoder,
    "mixtral": _decoder,
    "nemotron_h": _nemotron_h,
    "qwen2": _decoder,
    "qwen3": _decoder,
    "qwen3_5_moe": _qwen3_5_moe,
    "qwen3_moe": _qwen3_moe,
    "step3p5": _step3p5,
}
