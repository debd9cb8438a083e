"""DeepSeek-V4's layers: several residual streams, and attention to pooled runs of tokens."""

from functools import partial

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.attention import attend, turned
from streamq.families.arithmetic.decoder import activation, divisor, number, sigmoid_routing
from streamq.families.arithmetic.layer import LayerSpec, ProbedLayer
from streamq.families.arithmetic.numerics import normalized, sigmoid, softmax
from streamq.families.arithmetic.streams import cross_streams, spread, stream_mixes, summed
from streamq.models.family import ModelConfig

_INDEXER_INPUTS = ("index_compressor_kv", "index_compressor_gate", "index_weights")


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    divisor(config, "o_groups", config.count("num_attention_heads") * config.count("head_dim"))
    limited = activation(config, "hidden_act", number(config, "swiglu_limit", 0), early=True)
    theta = "compress_rope_theta" if config.values["compressed"] else "rope_theta"
    return sigmoid_routing(config, layer)._replace(
        after_embedding=partial(spread, config.count("hc_mult")),
        cross=cross_streams,
        before_final_norm=_merged,
        mixer=_attention,
        activation=limited,
        expert_activation=limited,
        theta=number(config, theta, 1e4),
        rotary=config.count("qk_rope_head_dim"),
        adjacent_pairs=True,
        yarn_factor=1,
        normalizes_scores=True,
        groups=1,
        kept_groups=1,
    )


def _merged(outer: ProbedLayer, streams: Floats) -> Floats:
    mixes = stream_mixes(outer, "head", streams) * outer.values("head_mixing_scale")
    return summed(sigmoid(mixes + outer.values("head_mixing_base")), streams)


def _attention(layer: ProbedLayer, inputs: Floats) -> Floats:
    spec, count = layer.spec, len(inputs)
    reduced = layer.norm("attention_q_norm", layer.project("attention_q_a", inputs))
    queries = layer.project("attention_q", reduced).reshape(count, spec.heads, -1)
    queries = _turned(layer, normalized(queries, spec.epsilon))
    entries = layer.norm("attention_kv_norm", layer.project("attention_kv", inputs))
    entries, known_from = _turned(layer, entries[:, None]), np.arange(count)
    if "compressor_kv" in layer:
        rate = layer.weight("compressor_positions").shape[0]
        pooled = _pooled(layer, inputs, rate)
        entries = np.concatenate([entries, _turned(layer, pooled[:, None], rate)])
        known_from = np.concatenate([known_from, np.arange(rate - 1, count, rate)])
    if "index_q" in layer:  # The indexer would choose all of so few entries.
        layer.note("index_q", reduced)
        for key in _INDEXER_INPUTS:
            layer.note(key, inputs)
    mixed = _turned(layer, attend(layer, queries, entries, entries, known_from), -1)
    grouped = mixed.reshape(count, layer.weight("attention_o_a").shape[0], -1)
    return layer.project("attention_o", layer.project("attention_o_a", grouped).reshape(count, -1))


def _turned(layer: ProbedLayer, heads: Floats, step: int = 1) -> Floats:
    """In place, on the last channels."""
    last = heads[..., -layer.spec.rotary :]
    last[...] = turned(last, layer.spec, step)
    return heads


def _pooled(layer: ProbedLayer, inputs: Floats, rate: int) -> Floats:
    runs, size = len(inputs) // rate, layer.spec.head_size
    values, gates = (
        layer.project(key, inputs)[: runs * rate].reshape(runs, rate, layer.weight(key).shape[0])
        for key in ("compressor_kv", "compressor_gate")
    )
    gates = gates + layer.values("compressor_positions")
    if values.shape[-1] > size:  # A run's first channels go to the entry of the next run.
        values, gates = (
            np.concatenate([np.roll(each[..., :size], 1, 0), each[..., size:]], 1)
            for each in (values, gates)
        )
        gates[:1, :rate] = -np.inf
    pooled = (softmax(gates.swapaxes(1, 2)).swapaxes(1, 2) * values).sum(axis=1)
    return layer.norm("compressor_norm", pooled)
