"""Which experts each probe goes to."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.layer import Layer
from streamq.families.arithmetic.numerics import finite, shares, sigmoid, softmax, softplus
from streamq.families.arithmetic.tokens import look_up
from streamq.models.roles import Role


class Routes(NamedTuple):
    """Each is [probes, experts]."""

    chosen: NDArray[np.bool]
    weights: Floats
    nearest: NDArray[np.intp]  # For each expert its probes, then those that it narrowly missed.


def route(layer: Layer, inputs: Floats) -> Routes:
    settings, logits = layer.settings, layer.project("router", inputs)
    if settings.scoring == "softmax":
        scores = softmax(logits)
    else:
        scores = sigmoid(logits) if settings.scoring == "sigmoid" else np.sqrt(softplus(logits))
    steered = scores
    if layer.has("router_bias", Role.PARAMETER):
        steered = scores + layer.values("router_bias")
    if "router_table" in layer:
        listed = look_up(layer, "router_table")[..., None] == np.arange(scores.shape[1])
        steered = np.where(listed.any(axis=1), np.inf, scores)
    grouped = steered.reshape(len(inputs), settings.groups, -1)
    merits = np.sort(grouped, axis=-1)[..., -2:].sum(axis=-1)
    allowed = _ranks(merits)[..., None] < settings.kept_groups
    ranks = _ranks(np.where(allowed, grouped, -np.inf).reshape(scores.shape))
    chosen = ranks < settings.routed
    weights = scores * chosen
    weights = (shares(weights) if settings.normalizes_scores else weights) * settings.routed_scale
    return Routes(chosen, finite(weights), np.argsort(ranks, axis=0, kind="stable"))


def _ranks(scores: Floats) -> NDArray[np.intp]:
    """0 for the best of each row. The default sort breaks ties as the CPU has it."""
    return np.argsort(np.argsort(-scores, axis=-1, kind="stable"), axis=-1, kind="stable")
