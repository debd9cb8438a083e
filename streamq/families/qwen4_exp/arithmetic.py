"""Qwen4's layers: gated residual streams, to which one layer adds what it finds for n-grams."""

import math
from functools import partial

import numpy as np

from streamq.containers.dtypes import Floats, numpy_dtype
from streamq.families.arithmetic.decoder import decoder, divisor
from streamq.families.arithmetic.layer import LayerSpec, ProbedLayer, State, probe_tokens
from streamq.families.arithmetic.mixers import convolved, gated_delta_net
from streamq.families.arithmetic.numerics import normalized, sigmoid, silu
from streamq.families.arithmetic.streams import spread
from streamq.families.qwen4_exp.config import end_of_text
from streamq.models.family import ModelConfig
from streamq.models.weights import read_stored


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    groups = divisor(config, "linear_num_key_heads", config.count("linear_num_value_heads"))
    gate = sigmoid if config.values["output_gate_type"] == "sigmoid" else silu
    usual, delta = decoder(config, layer), partial(gated_delta_net, groups, gate=gate)
    has_ngrams = config.values.get("has_ngrams")
    ngrams = (end_of_text(config), config.count("split_ngram_parts")) if has_ngrams else None
    return usual._replace(
        after_embedding=partial(spread, config.count("hc_count")),
        cross=partial(_cross, ngrams),
        before_final_norm=lambda outer, streams: _read(outer, "final", streams)[0],
        has_final_norm=False,
        mixer=usual.mixer if config.values["full_attention"] else delta,
        normalizes_scores=bool(config.values["norm_topk_prob"]),
        norm_offset=float(config.values["full_attention"]),  # The mixer's own norm has none.
        looked_up=("ngram_table",),
    )


def _cross(ngrams: tuple[int, int] | None, layer: ProbedLayer, state: State) -> State:
    streams = state["hidden"]
    if ngrams:
        streams = streams + _recalled(layer, _looked_up(layer, *ngrams), streams)
    for kind, part in ("attention", layer.spec.mixer), ("mlp", layer.spec.feedforward):
        inputs, flat = _read(layer, kind, streams)
        shares = 2 * sigmoid(layer.project(f"{kind}_mixing_inject", flat) / streams.shape[1])
        streams = streams + shares[..., None] * part(layer, inputs)[:, None]
    return {"hidden": streams}


def _norm(layer: ProbedLayer, key: str, streams: Floats) -> Floats:
    gains = (1 + layer.values(key)).reshape(streams.shape[1:])
    return normalized(streams, layer.spec.epsilon) * gains


def _read(layer: ProbedLayer, kind: str, streams: Floats) -> tuple[Floats, Floats]:
    """What a part reads, and all the normalized streams side by side."""
    flat = _norm(layer, f"{kind}_norm", streams).reshape(len(streams), -1)
    reduced = silu(layer.project(f"{kind}_mixing_down", flat) / streams.shape[1])
    gated = sigmoid(layer.project(f"{kind}_mixing_up", reduced)) * flat
    return gated.reshape(streams.shape).mean(axis=1), flat


def _looked_up(layer: ProbedLayer, end: int, shards: int) -> Floats:
    """For each probe, a row for each hash of each n-gram that ends with it."""
    constants = (layer.weight(f"ngram_{key}") for key in ("multipliers", "offsets", "sizes"))
    factors, offsets, sizes = (
        read_stored(layer.source, own).view(numpy_dtype(own.dtype)).astype(np.int64).tolist()
        for own in constants
    )
    rows, each = layer.weight("ngram_table 0").shape[0], len(sizes) // (len(factors) - 1)
    recent, places = [end] * len(factors), []
    for token in probe_tokens(layer.spec.vocabulary, layer.spec.first_token):
        recent = [token, *([end] * len(factors) if recent[0] == end else recent)][: len(factors)]
        hashes = np.bitwise_xor.accumulate(np.multiply(recent, factors))[1:].repeat(each).tolist()
        places += [o + h % max(1, n) for h, o, n in zip(hashes, offsets, sizes, strict=False)]

    def row(place: int) -> Floats:
        shard, own = divmod(place % (shards * rows), rows)
        return layer.values(f"ngram_table {shard}", range(own, own + 1))

    found = np.concatenate(list(layer.threads.map(row, places)))
    return found.reshape(-1, len(sizes) * found.shape[1])


def _recalled(layer: ProbedLayer, found: Floats, streams: Floats) -> Floats:
    keys = _norm(layer, "ngram_key_norm", layer.project("ngram_key", found).reshape(streams.shape))
    fits = (keys * _norm(layer, "ngram_query_norm", streams)).sum(-1, keepdims=True)
    gates = sigmoid(np.sign(fits) * np.sqrt(np.abs(fits) / math.sqrt(streams.shape[-1])))
    values = gates * layer.project("ngram_value", found)[:, None]
    flat = _norm(layer, "ngram_conv_norm", values).reshape(len(streams), -1)
    dilation = layer.weight("ngram_multipliers").shape[0]
    return values + convolved(layer, "ngram_conv", flat, dilation).reshape(streams.shape)
