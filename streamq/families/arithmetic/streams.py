"""Hyper-connections: several residual streams, which each part reads, writes and mixes."""

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.layer import Part, ProbedLayer, State
from streamq.families.arithmetic.numerics import normalized, shares, sigmoid, softmax

_SINKHORN_ROUNDS = 20


def spread(ways: int, outer: ProbedLayer, hidden: Floats) -> State:
    return {"hidden": np.repeat(hidden[:, None], ways, 1)}


def cross_streams(layer: ProbedLayer, state: State) -> State:
    streams = _through(layer, "attention", layer.spec.mixer, state["hidden"])
    return {"hidden": _through(layer, "mlp", layer.spec.feedforward, streams)}


def stream_mixes(layer: ProbedLayer, kind: str, streams: Floats) -> Floats:
    flat = normalized(streams.reshape(len(streams), -1), layer.spec.epsilon)
    return layer.linear(f"{kind}_mixing_fn", flat)


def summed(weights: Floats, streams: Floats) -> Floats:
    total: Floats = (weights[..., None] * streams).sum(axis=1)
    return total


def _through(layer: ProbedLayer, kind: str, part: Part, streams: Floats) -> Floats:
    count, ways, _ = streams.shape
    scales = np.repeat(layer.values(f"{kind}_mixing_scale"), [ways, ways, ways * ways])
    mixes = stream_mixes(layer, kind, streams) * scales + layer.values(f"{kind}_mixing_base")
    reading, writing, carrying = np.split(mixes, [ways, 2 * ways], -1)
    carried = softmax(carrying.reshape(count, ways, ways))
    for _ in range(2 * _SINKHORN_ROUNDS - 1):  # An odd count, which leaves it as [to, from].
        carried = shares(np.ascontiguousarray(carried.swapaxes(1, 2)))
    outputs = part(layer, layer.norm(f"{kind}_norm", summed(sigmoid(reading), streams)))
    result = 2 * sigmoid(writing)[..., None] * outputs[:, None]
    for way in range(ways):
        result[:, way] += summed(carried[:, way], streams)
    return result
