"""Gemma 4's layers: norms after each block, experts beside the MLP, and inputs of their own."""

import math

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.attention import attend, turned
from streamq.families.arithmetic.feedforward import mixture, mlp
from streamq.families.arithmetic.layer import Layer, State
from streamq.families.arithmetic.numerics import gelu, normalized
from streamq.families.arithmetic.routing import route
from streamq.families.arithmetic.tokens import look_up


def layer_inputs(outer: Layer, hidden: Floats) -> Floats:
    """[probes, layers, channels]"""
    size = outer.weight("layer_input_norm").shape[0]
    projected = outer.project("layer_input_projection", hidden) / math.sqrt(hidden.shape[1])
    projected = outer.norm("layer_input_norm", projected.reshape(len(hidden), -1, size))
    listed = look_up(outer, "layer_input_embedding").reshape(projected.shape)
    projected += listed * math.sqrt(size)
    projected /= math.sqrt(2)
    return projected


def cross_gemma(layer: Layer, state: State) -> State:
    state, hidden = dict(state), state["hidden"]
    attended = _attention(layer, layer.norm("attention_norm", hidden), state)
    hidden = hidden + layer.norm("attention_output_norm", attended)
    outputs = mlp(layer, "mlp", layer.norm("mlp_norm", hidden))
    if "router" in layer:
        outputs = layer.norm("mlp_output_norm", outputs) + _experts(layer, hidden)
    hidden = hidden + layer.norm("feedforward_output_norm", outputs)
    if "layer_input_gate" in layer:
        own, state["inputs"] = np.split(state["inputs"], [1], 1)
        gated = gelu(layer.project("layer_input_gate", hidden)) * own[:, 0]
        hidden += layer.norm("layer_input_output_norm", layer.project("layer_input_output", gated))
    return state | {"hidden": hidden * layer.values("layer_scale")}


def _attention(layer: Layer, inputs: Floats, state: State) -> Floats:
    """It leaves its keys and values in `state`, for the later layers that have none."""
    settings, kind = layer.settings, layer.settings.attention_kind
    by_head = (len(inputs), -1, settings.head_size)
    queries = layer.norm("attention_q_norm", layer.project("attention_q", inputs).reshape(by_head))
    if "attention_k" in layer:
        keys = values = layer.project("attention_k", inputs).reshape(by_head)
        if "attention_v" in layer:
            values = layer.project("attention_v", inputs).reshape(by_head)
        state[f"{kind} keys"] = turned(layer.norm("attention_k_norm", keys), settings)
        state[f"{kind} values"] = normalized(values, settings.epsilon)
    mixed = attend(layer, turned(queries, settings), state[f"{kind} keys"], state[f"{kind} values"])
    return layer.project("attention_o", mixed.reshape(len(inputs), -1))


def _experts(layer: Layer, hidden: Floats) -> Floats:
    scale = layer.values("router_input_scale") / math.sqrt(hidden.shape[1])
    routes = route(layer, normalized(hidden, layer.settings.epsilon) * scale)
    routes = routes._replace(weights=routes.weights * layer.values("router_output_scale"))
    return layer.norm(
        "expert_output_norm", mixture(layer, layer.norm("expert_norm", hidden), routes)
    )
