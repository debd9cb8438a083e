"""MLPs, mixtures of them, and which experts each probe goes to."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamq.containers.dtypes import Floats
from streamq.containers.folder import Folder
from streamq.families.arithmetic.layer import Block, ProbedLayer, Routes, Threads
from streamq.families.arithmetic.numerics import finite, mean_squares, shares, sigmoid
from streamq.models.roles import Role

_FEWEST_PROBES = 16  # An expert that gets fewer also takes those that it came closest to getting.
_PRIOR_PROBES = 8  # What the estimate that an expert is shrunk towards counts for.
_COLUMNS_AT_ONCE = 512
_OF_EXPERTS = {f"expert_{kind}{end}" for kind in ("gate", "up", "down") for end in ("", "_bias")}
_MOST_VALUES = 2**25  # Of the up projections of one task's experts.


def moe(layer: ProbedLayer, inputs: Floats) -> Floats:
    routes = layer.spec.router(layer, inputs)
    if "latent_in" in layer:
        latent = mixture(layer, layer.project("latent_in", inputs), routes)
        outputs = layer.project("latent_out", layer.norm("latent_norm", latent))
    else:
        outputs = mixture(layer, inputs, routes)
    if "shared_router" in layer:
        share = sigmoid(layer.project("shared_router", inputs))
        return outputs + share * mlp(layer, inputs, "shared")
    return outputs + mlp(layer, inputs, "shared") if "shared_up" in layer else outputs


def mlp(layer: ProbedLayer, inputs: Floats, kind: str = "mlp") -> Floats:
    hidden = layer.project(f"{kind}_up", inputs)
    gates = layer.project(f"{kind}_gate", inputs) if f"{kind}_gate" in layer else hidden

    def activate(own: slice) -> Floats:
        opened, passed = layer.spec.activation(gates[:, own], hidden[:, own])
        return opened * passed

    parts = [slice(at, at + _COLUMNS_AT_ONCE) for at in range(0, hidden.shape[1], _COLUMNS_AT_ONCE)]
    for own, part in zip(parts, layer.threads.map(activate, parts), strict=True):
        hidden[:, own] = part
    return layer.project(f"{kind}_down", hidden)


class _Probed(NamedTuple):
    """What one expert gets."""

    probes: NDArray[np.intp]
    routed: int  # How many of those it was chosen for.
    scores: Floats


@dataclass(frozen=True)
class _Experts:
    source: Folder
    block: Block  # With only these experts' weights.
    inputs: Floats
    each: list[_Probed]

    @np.errstate(all="ignore")
    def __call__(self) -> list[tuple[Floats, Floats, Floats | None]]:
        everyone = mean_squares(self.inputs)
        return [self._run(number, own, everyone) for number, own in enumerate(self.each)]

    def _run(
        self, number: int, given: _Probed, everyone: Floats
    ) -> tuple[Floats, Floats, Floats | None]:
        own, (probes, routed, scores) = (
            ProbedLayer(self.source, self.block, Threads(), number),
            given,
        )
        taken = self.inputs[probes]
        if own.spec.weighs_inputs:
            taken = taken * scores[:, None]
        ups = own.linear("expert_up", taken)
        gates = own.linear("expert_gate", taken) if "expert_gate" in own else ups
        opened, passed = own.spec.expert_activation(gates, ups)
        hidden = opened * passed
        entering = _shrunk(mean_squares(taken), len(probes), everyone)
        # A few probes miss the channels that fire rarely, so give every channel a typical share.
        even = mean_squares(opened).mean(keepdims=True) * mean_squares(passed).mean()
        leaving = _shrunk(mean_squares(hidden), len(probes), even)
        return entering, leaving, own.linear("expert_down", hidden[:routed]) if routed else None


def mixture(layer: ProbedLayer, inputs: Floats, routes: Routes) -> Floats:
    experts, counts = routes.weights.shape[1], routes.chosen.sum(axis=0).tolist()
    stored = {key: own for key, own in layer.block.weights.items() if key in _OF_EXPERTS}

    def task(some: list[int]) -> _Experts:
        block = Block(layer.spec, {key: [own[n] for n in some] for key, own in stored.items()})
        probes = [routes.nearest[: max(counts[n], _FEWEST_PROBES), n] for n in some]
        each = [
            _Probed(p, counts[n], routes.scores[p, n]) for n, p in zip(some, probes, strict=True)
        ]
        return _Experts(layer.source, block, inputs, each)

    entering = np.empty((experts, inputs.shape[1]), np.float32)
    leaving = np.empty((experts, layer.weight("expert_down").shape[1]), np.float32)
    # Read in the source's order, where 10 often comes before 2, but summed in the experts' own.
    places = [(w.stored.file, w.stored.offset, w.start) for w in stored["expert_up"]]
    order, results = sorted(range(experts), key=places.__getitem__), {}
    most = max(1, _MOST_VALUES // math.prod(layer.weight("expert_up").shape))
    length = min(most, -(-experts // (2 * layer.threads.workers)))
    tasks = (task(order[first : first + length]) for first in range(0, experts, length))
    for expert, result in zip(order, chain.from_iterable(layer.threads.run(tasks)), strict=True):
        entering[expert], leaving[expert], results[expert] = result
    outputs = np.zeros_like(inputs)
    for expert, done in sorted(results.items()):
        if done is not None:
            probes = routes.nearest[: len(done), expert]
            weights = 1 if layer.spec.weighs_inputs else routes.weights[probes, expert, None]
            outputs[probes] += done * weights
    layer.importance.update(expert_gate=entering, expert_up=entering, expert_down=leaving)
    return outputs


def _shrunk(seen: Floats, count: int, prior: Floats) -> Floats:
    result: Floats = (count * seen + _PRIOR_PROBES * prior) / (count + _PRIOR_PROBES)
    return result


def route(layer: ProbedLayer, inputs: Floats) -> Routes:
    spec = layer.spec
    steered = scores = spec.scoring(layer.project("router", inputs))
    if layer.has("router_bias", Role.PARAMETER):
        steered = scores + layer.values("router_bias")
    if "router_table" in layer:
        listed = layer.look_up("router_table")[..., None] == np.arange(scores.shape[1])
        steered = np.where(listed.any(axis=1), np.inf, scores)
    grouped = steered.reshape(len(inputs), spec.groups, -1)
    merits = np.sort(grouped, axis=-1)[..., -2:].sum(axis=-1)
    allowed = _ranks(merits)[..., None] < spec.kept_groups
    ranks = _ranks(np.where(allowed, grouped, -np.inf).reshape(scores.shape))
    chosen = ranks < spec.routed
    weights = scores * chosen
    weights = (shares(weights) if spec.normalizes_scores else weights) * spec.routed_scale
    return Routes(chosen, finite(weights), finite(scores), np.argsort(ranks, axis=0, kind="stable"))


def _ranks(scores: Floats) -> NDArray[np.intp]:
    """0 for the best of each row. The default sort breaks ties as the CPU has it."""
    return np.argsort(np.argsort(-scores, axis=-1, kind="stable"), axis=-1, kind="stable")


def glu(
    function: Callable[[Floats], Floats], limit: float, early: bool, gates: Floats, ups: Floats
) -> tuple[Floats, Floats]:
    """A limit of zero is none. An `early` one caps the gates before the function, not after it."""
    if not limit:
        return function(gates), ups
    opened = function(np.minimum(gates, limit)) if early else np.minimum(function(gates), limit)
    return opened, np.clip(ups, -limit, limit)


def offset_glu(alpha: float, limit: float, gates: Floats, ups: Floats) -> tuple[Floats, Floats]:
    """OpenAI's: a steeper gate, and 1 added to what passes it."""
    opened, passed = glu(lambda own: own * sigmoid(alpha * own), limit, True, gates, ups)
    return opened, passed + 1


def squared_relu(gates: Floats, ups: Floats) -> tuple[Floats, Floats]:
    return np.maximum(gates, 0), ups
