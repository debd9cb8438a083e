"""Gemma 4's layers: norms after each block, experts beside the MLP, and inputs of their own."""

import math
from functools import partial

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.attention import attend, turned
from streamq.families.arithmetic.decoder import decoder, number
from streamq.families.arithmetic.feedforward import mixture, mlp, route
from streamq.families.arithmetic.layer import LayerSpec, ProbedLayer, State
from streamq.families.arithmetic.numerics import gelu, normalized
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    kind = config.values["layer_types"][layer]
    return decoder(config, layer, "hidden_activation")._replace(
        after_embedding=_with_layer_inputs,
        cross=partial(_cross, kind),
        looked_up=("layer_input_embedding",),
        attention_scale=1,
        embedding_scale=math.sqrt(config.count("hidden_size")),
        routed=int(number(config, "top_k_experts", 0)),
    )


def _with_layer_inputs(outer: ProbedLayer, hidden: Floats) -> State:
    if "layer_input_embedding" not in outer:
        return {"hidden": hidden}
    size = outer.weight("layer_input_norm").shape[0]
    projected = outer.project("layer_input_projection", hidden) / math.sqrt(hidden.shape[1])
    projected = outer.norm("layer_input_norm", projected.reshape(len(hidden), -1, size))
    listed = outer.look_up("layer_input_embedding").reshape(projected.shape)
    projected += listed * math.sqrt(size)
    projected /= math.sqrt(2)
    return {"hidden": hidden, "inputs": projected}  # [probes, layers, channels]


def _cross(kind: str, layer: ProbedLayer, state: State) -> State:
    state, hidden = dict(state), state["hidden"]
    attended = _attention(kind, layer, layer.norm("attention_norm", hidden), state)
    hidden = hidden + layer.norm("attention_output_norm", attended)
    outputs = mlp(layer, layer.norm("mlp_norm", hidden))
    if "router" in layer:
        outputs = layer.norm("mlp_output_norm", outputs) + _experts(layer, hidden)
    hidden = hidden + layer.norm("feedforward_output_norm", outputs)
    if "layer_input_gate" in layer:
        own, state["inputs"] = np.split(state["inputs"], [1], 1)
        gated = gelu(layer.project("layer_input_gate", hidden)) * own[:, 0]
        hidden += layer.norm("layer_input_output_norm", layer.project("layer_input_output", gated))
    return state | {"hidden": hidden * layer.values("layer_scale")}


def _attention(kind: str, layer: ProbedLayer, inputs: Floats, state: State) -> Floats:
    """It leaves its keys and values in `state`, for the later layers of its kind that have none."""
    spec, by_head = layer.spec, (len(inputs), -1, layer.spec.head_size)
    queries = layer.norm("attention_q_norm", layer.project("attention_q", inputs).reshape(by_head))
    if "attention_k" in layer:
        keys = values = layer.project("attention_k", inputs).reshape(by_head)
        if "attention_v" in layer:
            values = layer.project("attention_v", inputs).reshape(by_head)
        state[f"{kind} keys"] = turned(layer.norm("attention_k_norm", keys), spec)
        state[f"{kind} values"] = normalized(values, spec.epsilon)
    mixed = attend(layer, turned(queries, spec), state[f"{kind} keys"], state[f"{kind} values"])
    return layer.project("attention_o", mixed.reshape(len(inputs), -1))


def _experts(layer: ProbedLayer, hidden: Floats) -> Floats:
    scale = layer.values("router_input_scale") / math.sqrt(hidden.shape[1])
    routes = route(layer, normalized(hidden, layer.spec.epsilon) * scale)
    routes = routes._replace(weights=routes.weights * layer.values("router_output_scale"))
    outputs = mixture(layer, layer.norm("expert_norm", hidden), routes)
    return layer.norm("expert_output_norm", outputs)
