"""Causal attention among the probes. They are fewer than any sliding window is long."""

import math

import numpy as np
from numpy.typing import NDArray

from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.layer import LayerSpec, ProbedLayer
from streamq.families.arithmetic.numerics import (
    exp,
    logarithm,
    normalized,
    rotations,
    shares,
    sigmoid,
    times,
)

_SCORES_AT_ONCE = 2**15


def grouped_attention(layer: ProbedLayer, inputs: Floats) -> Floats:
    spec, by_head = layer.spec, (len(inputs), -1, layer.spec.head_size)
    queries = layer.project("attention_q", inputs).reshape(len(inputs), spec.heads, -1)
    queries, gates = np.split(queries, [spec.head_size], -1)  # Any further rows are gates.
    keys = layer.project("attention_k", inputs).reshape(by_head)
    values = layer.project("attention_v", inputs).reshape(by_head)
    queries = turned(layer.norm("attention_q_norm", queries), spec)
    keys = turned(layer.norm("attention_k_norm", keys), spec)
    if spec.normalizes_heads:
        queries, keys = normalized(queries, spec.epsilon), normalized(keys, spec.epsilon)
    for key in ("index_q", "index_k"):  # An indexer would choose all of so few probes.
        if key in layer:
            layer.note(key, inputs)
    mixed = attend(layer, queries, keys, values)
    if gates.size:
        mixed *= sigmoid(gates)
    if "attention_gate" in layer:
        mixed *= sigmoid(layer.project("attention_gate", inputs))[..., None]
    return layer.project("attention_o", mixed.reshape(len(inputs), -1))


def latent_attention(layer: ProbedLayer, inputs: Floats) -> Floats:
    """Multi-head latent attention, in the absorbed form that MLX and llama.cpp run."""
    spec, count = layer.spec, len(inputs)
    if "attention_q_a" in layer:
        reduced = layer.norm("attention_q_a_norm", layer.project("attention_q_a", inputs))
        queries = layer.project("attention_q_b", reduced)
        if "index_q" in layer:
            for key, own in {
                "index_q": reduced,
                "index_k": inputs,
                "index_weights": inputs,
            }.items():
                layer.note(key, own)
    else:
        queries = layer.project("attention_q", inputs)
    queries = queries.reshape(count, spec.heads, -1)
    plain, placed = np.split(queries, [spec.head_size - spec.rotary], -1)
    joint = layer.project("attention_kv_a", inputs)[:, None]
    latent, places = np.split(joint, [joint.shape[-1] - spec.rotary], -1)
    latent = layer.norm("attention_kv_a_norm", latent)
    keys = np.concatenate([latent, turned(places, spec)], -1)
    queries = np.concatenate([layer.project("attention_k", plain), turned(placed, spec)], -1)
    mixed = layer.project("attention_v", attend(layer, queries, keys, latent))
    mixed = mixed.reshape(count, -1)
    if "attention_gate" in layer:
        mixed *= sigmoid(layer.project("attention_gate", inputs))
    return layer.project("attention_o", mixed)


def turned(heads: Floats, spec: LayerSpec, step: int = 1) -> Floats:
    """The rope, on the first channels of [probes, heads, channels]. Probes are `step` apart."""
    pairs = spec.rotary // 2
    if not pairs:
        return heads
    positions = range(0, len(heads) * step, step)
    cosines, sines = rotations(positions, spec.theta, pairs, int(spec.rotary * spec.turning) // 2)
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if spec.adjacent_pairs:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    result = heads.copy()
    result[..., first] = heads[..., first] * cosines - heads[..., second] * sines
    result[..., second] = heads[..., second] * cosines + heads[..., first] * sines
    return result


def attend(
    layer: ProbedLayer,
    queries: Floats,
    keys: Floats,
    values: Floats,
    known_from: NDArray[np.intp] | None = None,
) -> Floats:
    """All are [probes, heads, channels]. Neighbouring query heads share a head of keys.

    `known_from` has the first probe that sees each key, where keys are not one to a probe.
    """
    spec, (count, heads, _) = layer.spec, queries.shape
    sharpening = 1 + 0.1 * logarithm(spec.yarn_factor)
    scale = (spec.attention_scale or 1 / math.sqrt(spec.head_size)) * sharpening * sharpening
    sinks = layer.values("attention_sinks") if "attention_sinks" in layer else None
    probes = np.arange(count)
    visible = probes[:, None, None] >= (probes if known_from is None else known_from)
    sharing, most = heads // keys.shape[1], max(1, _SCORES_AT_ONCE // (count * count))

    def mix(own: slice) -> Floats:
        shared, asking = own.start // sharing, queries[:, own] * scale
        scores = times(asking.reshape(-1, asking.shape[-1]), keys[:, shared])
        scores = np.where(visible, scores.reshape(count, -1, len(keys)), -np.inf)
        top = scores.max(axis=-1, keepdims=True)
        odds = exp(scores - top)
        if sinks is None:
            odds = shares(odds)
        else:
            odds /= odds.sum(axis=-1, keepdims=True) + exp(sinks[own, None] - top)
        return times(odds.reshape(-1, len(keys)), values[:, shared].T)

    batches = [
        slice(first, min(first + most, group + sharing))
        for group in range(0, heads, sharing)
        for first in range(group, group + sharing, most)
    ]
    mixed = np.empty((count, heads, values.shape[-1]), np.float32)
    for own, part in zip(batches, layer.threads.map(mix, batches), strict=True):
        mixed[:, own] = part.reshape(count, -1, values.shape[-1])
    return mixed
