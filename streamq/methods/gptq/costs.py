"""What the pass takes of memory, disk and time, from shapes alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from streamq.engine.chosen_parts import ChosenMatrix
from streamq.methods.gptq.matrices import OUTPUT_ROLES
from streamq.models.weights import Weight
from streamq.planning.pieces import PIECE_ELEMENTS
from streamq.sizes import MiB

if TYPE_CHECKING:
    from streamq.forward.forward_pass import ForwardPass
    from streamq.forward.layer import Layer

SCRATCH = "scratch"  # The subfolder for the tokens of experts.
EXPERT_RUN_BYTES = 16 * MiB  # Of tokens in BF16, after which an expert takes no more at once.
STAND_INS = 512  # Tokens.

_OPERATIONS_EACH_SECOND = 60e9  # Of one core with AVX2, in float32.
_SECONDS_FOR_EACH_WEIGHT = 25e-9  # To read, search and round it, beside the products.
_BYTES_FOR_EACH_IN_A_PIECE = 28
_MOST_INPUTS_OF_A_WIDTH = 4  # In one layer: the other matrices of that width share them.
_USUAL_EXPERTS_FOR_A_TOKEN = 8


class Costs(NamedTuple):
    driver: int  # Bytes, beside the layer's weights and activations, or its tasks.
    each_task: int
    disk: int
    core_seconds: float


def costs_of(forward: "ForwardPass", matrices: Mapping[int, Sequence[ChosenMatrix]]) -> Costs:
    of_head = [matrix.weight for matrix in matrices.get(len(forward.layers), ())]
    each = [
        _of_layer(forward, layer, [matrix.weight for matrix in matrices.get(layer.index, ())])
        for layer in forward.layers
    ]
    seconds = _rounding_seconds(of_head, forward.tokens.size)
    each.append(Costs(_hessian_bytes(of_head), _piece_bytes(of_head), 0, seconds))
    driver, each_task, disk, core_seconds = zip(*each, strict=True)
    return Costs(max(driver), max(each_task), max(disk), sum(core_seconds))


def _of_layer(forward: "ForwardPass", layer: "Layer", rounded: Sequence[Weight]) -> Costs:
    tokens, states = forward.tokens.size, len(forward.tokens) * forward.needs.state
    dense = [weight for weight in rounded if weight.expert is None]
    running = _running_seconds([w for w in layer.weights if w.expert is None], tokens)
    driver, seconds = _hessian_bytes(dense), running + _rounding_seconds(dense, tokens)
    if not layer.experts:
        # The second stream runs the layer again, and each projection takes three more products.
        outputs = [weight for weight in dense if weight.spec.role in OUTPUT_ROLES]
        seconds += running + 2 * _running_seconds(outputs, tokens)
        widest = max((weight.shape[1] for weight in outputs), default=0)
        driver += 3 * 4 * max(map(_size, outputs), default=0)
        # Two streams and what is kept of them twice, and the projections' inputs and outputs.
        return Costs(driver, _piece_bytes(dense), 8 * states + 4 * tokens * widest, seconds)

    expert, count = layer.experts.each[0], len(layer.experts.each)
    (inner, width), picks = expert.up.weight.shape, tokens * _experts_for_a_token(layer)
    own = [weight for weight in rounded if weight.expert == 0]
    each = _running_seconds(expert.weights, picks / count) + _rounding_seconds(own, picks / count)
    longest = min(EXPERT_RUN_BYTES // (2 * width) + forward.batches[0].numel(), tokens)
    squares = 4 * (width**2 + inner**2)
    running_bytes = 6 * sum(map(_size, expert.weights)) + 4 * longest * (3 * width + 5 * inner)
    task = squares + max(running_bytes, 2 * 4 * max(width, inner) ** 2 + _piece_bytes(own))
    driver += 4 * width**2 + 16 * picks + 6 * width * picks // len(forward.batches)
    disk = 4 * states + 2 * 2 * width * picks
    return Costs(driver, max(task, _piece_bytes(dense)), disk, seconds + count * each)


def _experts_for_a_token(layer: "Layer") -> int:
    assert layer.experts
    stated = (getattr(module, "top_k", None) for module in layer.module.modules())
    usual = min(_USUAL_EXPERTS_FOR_A_TOKEN, len(layer.experts.each))
    return next((count for count in stated if isinstance(count, int)), usual)


def _size(weight: Weight) -> int:
    return math.prod(weight.shape)


def _widths(weights: Sequence[Weight]) -> list[int]:
    counts = Counter(weight.shape[1] for weight in weights)
    return [w for w, count in counts.items() for _ in range(min(count, _MOST_INPUTS_OF_A_WIDTH))]


def _hessian_bytes(weights: Sequence[Weight]) -> int:
    """All are summed at once. Factoring one takes two more of its size."""
    sizes = [4 * width**2 for width in _widths(weights)]
    return sum(sizes) + 2 * max(sizes, default=0)


def _piece_bytes(weights: Sequence[Weight]) -> int:
    return _BYTES_FOR_EACH_IN_A_PIECE * min(PIECE_ELEMENTS, max(map(_size, weights), default=0))


def _running_seconds(weights: Sequence[Weight], tokens: float) -> float:
    return 2 * tokens * sum(map(_size, weights)) / _OPERATIONS_EACH_SECOND


def _rounding_seconds(weights: Sequence[Weight], tokens: float) -> float:
    """Summing and factoring the Hessians, of which about two matrices share one, and feedback."""
    hessians = sum(tokens * w.shape[1] ** 2 + w.shape[1] ** 3 for w in weights) / 2
    feedback = sum(_size(weight) * weight.shape[1] for weight in weights)
    others = _SECONDS_FOR_EACH_WEIGHT * sum(map(_size, weights))
    return (hessians + feedback) / _OPERATIONS_EACH_SECOND + others
