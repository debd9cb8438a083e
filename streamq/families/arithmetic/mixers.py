"""Recurrent layers. Among so few probes they are cheapest as attention with a decaying mask."""

import math
from collections.abc import Callable

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.layer import ProbedLayer
from streamq.families.arithmetic.numerics import exp, normalized, sigmoid, silu, softplus, times


def mamba2(groups: int, layer: ProbedLayer, inputs: Floats) -> Floats:
    """`groups` counts the heads of keys."""
    count = len(inputs)
    inner, heads = layer.weight("mixer_out").shape[1], layer.weight("skip").shape[0]
    gates, mixed, steps = np.split(layer.project("mixer_in", inputs), [inner, -heads], -1)
    mixed = convolved(layer, "convolution", mixed)
    values = mixed[:, :inner].reshape(count, heads, -1)
    keys, queries = np.split(mixed[:, inner:].reshape(count, 2 * groups, -1), 2, 1)
    steps = softplus(steps + layer.values("time_step_bias"))
    odds = _overlaps(queries, keys, _decays(steps * exp(layer.values("decay"))))
    outputs = _mixed(odds, values * steps[..., None]) + values * layer.values("skip")[:, None]
    grouped = (outputs.reshape(count, -1) * silu(gates)).reshape(count, groups, -1)
    gated = normalized(grouped, layer.spec.epsilon).reshape(count, -1)
    return layer.project("mixer_out", gated * layer.values("mixer_norm"))


def gated_delta_net(
    groups: int, layer: ProbedLayer, inputs: Floats, gate: Callable[[Floats], Floats] = silu
) -> Floats:
    count = len(inputs)
    inner, heads = layer.weight("mixer_out").shape[1], layer.weight("mixer_decay").shape[0]
    mixed, gates, rates, steps = _delta_inputs(groups, layer, inputs)
    mixed = convolved(layer, "mixer_conv", mixed)
    both = mixed[:, :-inner].reshape(count, 2 * groups, -1)
    size = both.shape[-1]
    queries, keys = np.split(normalized(both, 1e-6 / size) / math.sqrt(size), 2, 1)
    steps = softplus(steps + layer.values("mixer_step_bias"))
    decays = _decays(steps * exp(layer.values("mixer_decay")))
    rates, recalls = sigmoid(rates), _overlaps(keys, keys, decays)
    # Each probe writes only the part of its value that its key does not already recall.
    written = mixed[:, -inner:].reshape(count, heads, -1)
    for at in range(count):
        recalled = (recalls[at, :at, :, None] * written[:at]).sum(axis=0)
        written[at] = (written[at] - recalled) * rates[at, :, None]
    outputs = _mixed(_overlaps(queries / math.sqrt(size), keys, decays), written)
    outputs = layer.norm("mixer_norm", outputs).reshape(count, -1)
    return layer.project("mixer_out", outputs * gate(gates))


def channel_delta_net(lower_bound: float, layer: ProbedLayer, inputs: Floats) -> Floats:
    """Here each channel of a key decays at its own rate. A bound of zero is none."""
    count, rates = len(inputs), exp(layer.values("mixer_decay"))[:, None]
    queries, keys, values = (
        convolved(layer, f"mixer_{own}_conv", layer.project(f"mixer_{own}", inputs)).reshape(
            count, len(rates), -1
        )
        for own in "qkv"
    )
    size = keys.shape[-1]
    queries, keys = (normalized(own, 1e-6 / size) / math.sqrt(size) for own in (queries, keys))
    steps = layer.project("mixer_f_b", layer.project("mixer_f_a", inputs))
    steps = (steps + layer.values("mixer_step_bias")).reshape(keys.shape)
    decays = exp(lower_bound * sigmoid(rates * steps) if lower_bound else -rates * softplus(steps))
    writing = sigmoid(layer.project("mixer_b", inputs))[..., None]
    outputs, left = np.empty_like(values), np.zeros_like(keys)  # What is left of each key.
    for at in range(count):
        left[:at] *= decays[at]
        recalled = ((left[:at] * keys[at]).sum(-1, keepdims=True) * values[:at]).sum(axis=0)
        values[at], left[at] = (values[at] - recalled) * writing[at], keys[at]
        odds = (left[: at + 1] * queries[at]).sum(-1, keepdims=True) / math.sqrt(size)
        outputs[at] = (odds * values[: at + 1]).sum(axis=0)
    reduced = layer.project("mixer_z_a", inputs) if "mixer_z_a" in layer else inputs
    gates = sigmoid(layer.project("mixer_z_b" if "mixer_z_a" in layer else "mixer_z", reduced))
    return layer.project("mixer_out", layer.norm("mixer_norm", outputs).reshape(count, -1) * gates)


def _delta_inputs(groups: int, layer: ProbedLayer, inputs: Floats) -> list[Floats]:
    """Queries, keys and values; the gates; and for each head its rate of writing, and its step."""
    if "mixer_z" in layer:
        return [layer.project(f"mixer_{part}", inputs) for part in ("qkv", "z", "b", "a")]
    # Two projections give them all, key head by key head.
    wide, narrow = (
        layer.project(key, inputs).reshape(len(inputs), groups, -1)
        for key in ("mixer_qkv", "mixer_b")
    )
    values = layer.weight("mixer_out").shape[1] // groups
    size = wide.shape[-1] // 2 - values
    parts = [*np.split(wide, np.cumsum([size, size, values]), -1), *np.split(narrow, 2, -1)]
    flat = [part.reshape(len(inputs), -1) for part in parts]
    return [np.concatenate(flat[:3], -1), *flat[3:]]


def convolved(layer: ProbedLayer, key: str, inputs: Floats, dilation: int = 1) -> Floats:
    taps, outputs = layer.values(key).reshape(inputs.shape[1], -1), np.zeros_like(inputs)
    for tap, back in zip(taps.T[::-1], range(0, len(inputs), dilation), strict=False):
        outputs[back:] += inputs[: len(inputs) - back] * tap
    return silu(outputs + layer.values(f"{key}_bias") if f"{key}_bias" in layer else outputs)


def _decays(rates: Floats) -> Floats:
    """[probe, earlier probe, head]: how much is left of what the earlier one wrote."""
    elapsed = np.cumsum(rates, axis=0, dtype=np.float64)
    left = exp((elapsed[None] - elapsed[:, None]).astype(np.float32))
    return np.where(np.tri(len(rates), dtype=np.bool)[..., None], left, np.float32(0))


def _overlaps(queries: Floats, keys: Floats, decays: Floats) -> Floats:
    groups = keys.shape[1]
    products = np.stack([times(queries[:, n], keys[:, n]) for n in range(groups)], -1)
    return np.repeat(products, decays.shape[-1] // groups, -1) * decays


def _mixed(odds: Floats, values: Floats) -> Floats:
    return np.stack([times(odds[..., n], values[:, n].T) for n in range(values.shape[1])], 1)
