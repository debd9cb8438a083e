"""The usual decoder layer, which families start from, and checked readings of a config."""

from functools import partial
from typing import Any

from streamq.families.arithmetic.attention import grouped_attention
from streamq.families.arithmetic.feedforward import glu, mlp, moe, route, squared_relu
from streamq.families.arithmetic.layer import Activation, LayerSpec, ProbedLayer, State
from streamq.families.arithmetic.numerics import gelu, sigmoid, silu, softmax, sqrt_softplus
from streamq.models.family import ModelConfig, bad_setting
from streamq.models.rope import rope_of

_GATES = {"silu": silu, "swish": silu, "gelu": gelu, "gelu_new": gelu, "gelu_pytorch_tanh": gelu}
_SCORINGS = {"softmax": softmax, "sigmoid": sigmoid, "sqrtsoftplus": sqrt_softplus}
_LARGEST = 1e30


def decoder(
    config: ModelConfig,
    layer: int,
    act: str = "hidden_act",
    kv: str = "num_key_value_heads",
    own: Activation | None = None,
) -> LayerSpec:
    """Grouped attention, then an MLP or softmax-routed experts.

    `act` and `kv` are config keys. A family's `own` activation takes the place of the config's.
    """
    heads, size = config.count("num_attention_heads"), config.count("head_dim")
    divisor(config, kv, heads)
    vocabulary, first = config.count("vocab_size"), config.values.get("bos_token_id")
    # A scaled rope differs only in its slow pairs, which barely turn among so few probes.
    rope = rope_of(config, layer)
    return LayerSpec(
        cross=_pre_norm,
        mixer=grouped_attention,
        feedforward=moe if config.values["sparse"] else mlp,
        router=route,
        scoring=softmax,
        activation=own or activation(config, act),
        expert_activation=own or activation(config, act),
        vocabulary=vocabulary,
        first_token=first if type(first) is int and 0 <= first < vocabulary else None,
        epsilon=number(config, "rms_norm_eps", 1e-6),
        heads=heads,
        head_size=size,
        theta=rope.theta,
        rotary=rope.channels,
        turning=rope.share if rope.kind == "proportional" else 1,
        yarn_factor=max(1, rope.factor) if rope.kind == "yarn" else 1,
        routed=int(number(config, "num_experts_per_tok", 0)),
    )


def sigmoid_routing(
    config: ModelConfig, layer: int, act: str = "hidden_act", own: Activation | None = None
) -> LayerSpec:
    """The same, with experts that are chosen within the best groups."""
    scoring = str(config.values.get("scoring_func", "sigmoid"))
    _require(config, "scoring_func", scoring in _SCORINGS)
    return decoder(config, layer, act, own=own)._replace(
        scoring=_SCORINGS[scoring],
        normalizes_scores=bool(config.values.get("norm_topk_prob", True)),
        routed_scale=number(config, "routed_scaling_factor", 1),
        groups=int(number(config, "n_group", 1)) or 1,
        kept_groups=int(number(config, "topk_group", 1)) or 1,
    )


def _pre_norm(layer: ProbedLayer, state: State) -> State:
    hidden, spec = state["hidden"], layer.spec
    for norm, part in ("attention_norm", spec.mixer), ("mlp_norm", spec.feedforward):
        hidden = hidden + spec.residual_scale * part(layer, layer.norm(norm, hidden))
    return {"hidden": hidden}


def activation(config: ModelConfig, key: str, limit: float = 0, early: bool = False) -> Activation:
    name = str(config.values.get(key))
    _require(config, key, name in (*_GATES, "relu2"))
    return partial(glu, _GATES[name], limit, early) if name in _GATES else squared_relu


def number(config: ModelConfig, key: str, default: float, layer: int = 0) -> float:
    value: Any = config.values.get(key)
    is_per_layer = isinstance(value, list) and layer < len(value)
    value = value[layer] if is_per_layer else value
    _require(config, key, value is None or (type(value) in (int, float) and 0 <= value < _LARGEST))
    return default if value is None else float(value)


def divisor(config: ModelConfig, key: str, total: int) -> int:
    _require(config, key, total % config.count(key) == 0)
    return config.count(key)


def _require(config: ModelConfig, key: str, holds: bool) -> None:
    if not holds:
        raise bad_setting(config.path, key, config.values.get(key), "a value that fits the model")
