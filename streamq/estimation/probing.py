"""The pass itself: the probes enter, cross each layer and reach the head."""

import random

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.estimation.arithmetic import finite, powers
from streamq.estimation.attention import grouped_attention, latent_attention
from streamq.estimation.coverage import PROBES
from streamq.estimation.feedforward import mixture, mlp
from streamq.estimation.layer import Layer
from streamq.estimation.routing import route

State = dict[str, Floats]  # All that one layer hands to the next.

_HEAD_START = 256
SEED = 0


def probe_tokens(vocabulary: int) -> list[int]:
    """Tokenizers number their tokens roughly from common to rare, so draw by Zipf's law."""
    edges = powers(1 + vocabulary / _HEAD_START, 2 * PROBES)[1::2]
    draw = random.Random(SEED).random  # The one method whose sequence Python guarantees.
    return sorted((int((edge - 1) * _HEAD_START) for edge in edges), key=lambda _: draw())


def enter(outer: Layer) -> State:
    tokens = probe_tokens(outer.weight("embedding").shape[0])
    rows = outer.threads.map(lambda n: outer.values("embedding", range(n, n + 1)), tokens)
    return {"hidden": finite(np.concatenate(list(rows)) * outer.settings.embedding_scale)}


def cross(layer: Layer, state: State) -> State:
    hidden, scale = state["hidden"], layer.settings.residual_scale
    attention = latent_attention if "attention_kv_a" in layer else grouped_attention
    hidden = hidden + scale * attention(layer, layer.norm("attention_norm", hidden))
    hidden = hidden + scale * _feedforward(layer, layer.norm("mlp_norm", hidden))
    return {"hidden": finite(hidden)}


def _feedforward(layer: Layer, inputs: Floats) -> Floats:
    if "router" not in layer:
        return mlp(layer, "mlp", inputs)
    outputs = mixture(layer, inputs, route(layer, inputs))
    if "shared_up" in layer:
        outputs += mlp(layer, "shared", inputs)
    return outputs


def leave(outer: Layer, state: State) -> State:
    final = outer.norm("final_norm", state["hidden"])
    outer.note("head", final)
    outer.note("embedding", np.ones_like(final) if "head" in outer else final)
    return {}
