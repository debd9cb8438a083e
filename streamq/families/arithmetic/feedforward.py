"""MLPs, and mixtures of them."""

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.layer import Layer
from streamq.families.arithmetic.numerics import gelu, mean_squares, sigmoid, silu
from streamq.families.arithmetic.routing import Routes, route

_FEWEST_PROBES = 16  # An expert that gets fewer also takes those that it came closest to getting.
_PRIOR_PROBES = 8  # What the estimate that an expert is shrunk towards counts for.
_COLUMNS_AT_ONCE = 512


def feedforward(layer: Layer, inputs: Floats) -> Floats:
    if "router" not in layer:
        return mlp(layer, "mlp", inputs)
    routes = route(layer, inputs)
    if "latent_in" in layer:
        latent = mixture(layer, layer.project("latent_in", inputs), routes)
        outputs = layer.project("latent_out", latent)
    else:
        outputs = mixture(layer, inputs, routes)
    if "shared_router" in layer:
        share = sigmoid(layer.project("shared_router", inputs))
        return outputs + share * mlp(layer, "shared", inputs)
    return outputs + mlp(layer, "shared", inputs) if "shared_up" in layer else outputs


def mlp(layer: Layer, kind: str, inputs: Floats) -> Floats:
    """`kind` is mlp or shared."""
    hidden = layer.project(f"{kind}_up", inputs)
    gates = layer.project(f"{kind}_gate", inputs) if f"{kind}_gate" in layer else hidden

    def activate(own: slice) -> Floats:
        opened, passed = _factors(layer, gates[:, own], hidden[:, own], layer.settings.mlp_limit)
        return opened * passed

    parts = [slice(at, at + _COLUMNS_AT_ONCE) for at in range(0, hidden.shape[1], _COLUMNS_AT_ONCE)]
    for own, part in zip(parts, layer.threads.map(activate, parts), strict=True):
        hidden[:, own] = part
    return layer.project(f"{kind}_down", hidden)


def mixture(layer: Layer, inputs: Floats, routes: Routes) -> Floats:
    experts, everyone = routes.weights.shape[1], mean_squares(inputs)

    def run(expert: int) -> tuple[Floats, Floats, Floats | None]:
        own, routed = layer.for_expert(expert), int(routes.chosen[:, expert].sum())
        probes = routes.nearest[: max(routed, _FEWEST_PROBES), expert]
        taken = inputs[probes]
        ups = own.linear("expert_up", taken)
        gates = own.linear("expert_gate", taken) if "expert_gate" in layer else ups
        opened, passed = _factors(layer, gates, ups, layer.settings.expert_limit)
        hidden = opened * passed
        entering = _shrunk(mean_squares(taken), len(probes), everyone)
        # A few probes miss the channels that fire rarely, so give every channel a typical share.
        even = mean_squares(opened).mean(keepdims=True) * mean_squares(passed).mean()
        leaving = _shrunk(mean_squares(hidden), len(probes), even)
        return entering, leaving, own.linear("expert_down", hidden[:routed]) if routed else None

    entering = np.empty((experts, inputs.shape[1]), np.float32)
    leaving = np.empty((experts, layer.weight("expert_down").shape[1]), np.float32)
    outputs = np.zeros_like(inputs)
    for expert, result in enumerate(layer.threads.map(run, range(experts))):
        entering[expert], leaving[expert], done = result
        if done is not None:
            probes = routes.nearest[: len(done), expert]
            outputs[probes] += done * routes.weights[probes, expert, None]
    layer.importance.update(expert_gate=entering, expert_up=entering, expert_down=leaving)
    return outputs


def _shrunk(seen: Floats, count: int, prior: Floats) -> Floats:
    result: Floats = (count * seen + _PRIOR_PROBES * prior) / (count + _PRIOR_PROBES)
    return result


def _factors(layer: Layer, gates: Floats, ups: Floats, limit: float) -> tuple[Floats, Floats]:
    """The activation is their product. In an MLP with no gate, `gates` is `ups`."""
    activation = layer.settings.activation
    if activation == "relu2":
        return np.maximum(gates, 0), ups
    if limit:
        ups = np.clip(ups, -limit, limit)
        gates = np.minimum(gates, limit) if layer.settings.limits_gate_early else gates
    if activation == "gpt_oss":
        return gates * sigmoid(1.702 * gates), ups + 1
    opened = silu(gates) if activation == "silu" else gelu(gates)
    return np.minimum(opened, limit) if limit else opened, ups
