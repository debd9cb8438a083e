"""Kimi-K3's layers. Each part reads a blend of the sums of all the blocks of layers so far."""

from functools import partial

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.attention import latent_attention
from streamq.families.arithmetic.decoder import number, sigmoid_routing
from streamq.families.arithmetic.layer import LayerSpec, ProbedLayer, State
from streamq.families.arithmetic.mixers import channel_delta_net
from streamq.families.arithmetic.numerics import normalized, sigmoid, softmax
from streamq.families.arithmetic.streams import spread, summed
from streamq.families.parts.delta_attention import lower_bound
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    limits = config.real("activation_situ_beta"), number(config, "activation_situ_linear_beta", 0)
    delta = partial(channel_delta_net, lower_bound(config))
    return sigmoid_routing(config, layer, own=partial(_situ, *limits))._replace(
        after_embedding=partial(spread, 1),
        cross=partial(_cross, layer % config.count("attn_res_block_size") == 0),
        before_final_norm=partial(_blended, "final"),
        mixer=delta if config.values["recurrent"] else latent_attention,
        head_size=config.count("query_head_dim"),
        rotary=config.count("qk_rope_head_dim"),
        turning=0,
    )


def _cross(opens_block: bool, layer: ProbedLayer, state: State) -> State:
    """The state is [probes, blocks, channels], and its last block is still being summed."""
    sums = state["hidden"].copy()
    inputs = layer.norm("attention_norm", _blended("attention", layer, sums))
    if opens_block:
        sums = np.concatenate([sums, np.zeros_like(sums[:, :1])], 1)
    sums[:, -1] += layer.spec.mixer(layer, inputs)
    inputs = layer.norm("mlp_norm", _blended("mlp", layer, sums))
    sums[:, -1] += layer.spec.feedforward(layer, inputs)
    return {"hidden": sums}


def _blended(kind: str, layer: ProbedLayer, sums: Floats) -> Floats:
    query = layer.values(f"{kind}_score") * layer.values(f"{kind}_score_norm")
    return summed(softmax((normalized(sums, layer.spec.epsilon) * query).sum(axis=-1)), sums)


def _situ(gate_limit: float, limit: float, gates: Floats, ups: Floats) -> tuple[Floats, Floats]:
    return _eased(gates, gate_limit) * sigmoid(gates), _eased(ups, limit) if limit else ups


def _eased(values: Floats, limit: float) -> Floats:
    """limit * tanh(values / limit)"""
    return limit * (2 * sigmoid(2 * values / limit) - 1)
