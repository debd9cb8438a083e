"""MLPs, and mixtures of them."""

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.estimation.arithmetic import gelu, mean_squares, sigmoid, silu
from streamq.estimation.layer import Layer
from streamq.estimation.routing import Routes

_FEWEST_PROBES = 16  # An expert that gets fewer also takes those that it came closest to getting.
_PRIOR_PROBES = 8  # What the estimate that an expert is shrunk towards counts for.
_COLUMNS_AT_ONCE = 512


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
        leaving = _shrunk(mean_squares(hidden), len(probes), _prior(opened, passed))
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


def _prior(opened: Floats, passed: Floats) -> Floats:
    """A product's mean square is much noisier than its factors'. Take those as independent."""
    gates = mean_squares(opened)
    return (gates + gates.mean()) / 2 * mean_squares(passed)


def _shrunk(seen: Floats, count: int, prior: Floats) -> Floats:
    return (count * seen + _PRIOR_PROBES * prior) / (count + _PRIOR_PROBES)


def _factors(layer: Layer, gates: Floats, ups: Floats, limit: float) -> tuple[Floats, Floats]:
    """The activation is their product. In an MLP with no gate, `gates` is `ups`."""
    activation = layer.settings.activation
    if activation == "gpt_oss":
        gates = np.minimum(gates, limit)
        return gates * sigmoid(1.702 * gates), np.clip(ups, -limit, limit) + 1
    if activation == "relu2":
        return np.maximum(gates, 0), ups
    opened = silu(gates) if activation == "silu" else gelu(gates)
    return (np.minimum(opened, limit), np.clip(ups, -limit, limit)) if limit else (opened, ups)
