"""Tunes a layer's routed experts in turn, each on the tokens that go to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from streamq.engine.chosen_parts import ChosenMatrix
from streamq.forward.experts import Experts
from streamq.forward.parameters import WeightTensors, tensors_of
from streamq.forward.states import States
from streamq.methods.tune.matrices import InputSquares, Matrices

BATCH_TOKENS = 512
MOST_TOKENS = 8 * BATCH_TOKENS
# An expert would learn a handful of tokens by heart, so others stand in, at this share.
_FEWEST_TOKENS = 2 * BATCH_TOKENS
_STAND_IN_SHARE = 0.25


@dataclass
class Routing:
    """What a layer's experts get and give, by batch."""

    original_inputs: States
    original_outputs: States
    inputs: States  # In the model as it is tuned so far.
    chosen: list[Tensor] = field(default_factory=list)
    shares: list[Tensor] = field(default_factory=list)


def tune_experts(
    experts: Experts,
    own: Sequence[ChosenMatrix],
    routing: Routing,
    care: Tensor,
    matrices: Matrices,
) -> None:
    """`care` says how much each token's squared error counts."""
    chosen, shares = torch.cat(routing.chosen), torch.cat(routing.shares).square()
    stand_in = _STAND_IN_SHARE**2 * float(shares.mean())
    for number in sorted({matrix.weight.expert or 0 for matrix in own}):
        is_own = chosen == number
        tokens = _tokens_for(is_own.any(1), number)
        counts = torch.where(is_own.any(1), (shares * is_own).sum(1), stand_in) * care
        of_expert = [matrix for matrix in own if matrix.weight.expert == number]
        _tune_expert(experts, number, of_expert, routing, tokens, counts[tokens], matrices)


def _tokens_for(is_routed: Tensor, seed: int) -> Tensor:
    """Routed ones are taken first. Batches are full, since torch keeps a kernel for each size."""
    count = BATCH_TOKENS * -(-int(is_routed.sum()) // BATCH_TOKENS)
    shuffled = torch.randperm(len(is_routed), generator=torch.Generator().manual_seed(seed))
    ranked = shuffled[(~is_routed[shuffled]).argsort(stable=True)]
    return ranked[: min(max(count, _FEWEST_TOKENS), MOST_TOKENS)].sort().values


def _gather(states: States, tokens: Tensor) -> Tensor:
    rows, first = [], 0
    for batch in states:
        rows.append(batch[tokens[(first <= tokens) & (tokens < first + len(batch))] - first])
        first += len(batch)
    return torch.cat(rows)


def _tune_expert(
    experts: Experts,
    number: int,
    own: Sequence[ChosenMatrix],
    routing: Routing,
    tokens: Tensor,
    counts: Tensor,
    matrices: Matrices,
) -> None:
    batches, squares = -(-len(tokens) // BATCH_TOKENS), InputSquares()
    counts = counts / counts.max().clamp(min=1e-30)

    def dealt(rows: Tensor) -> list[Tensor]:
        return [rows[batch::batches].contiguous() for batch in range(batches)]

    def target(inputs: Tensor, sizes: Tensor) -> Tensor:
        original = tensors_of(matrices.original)
        return experts.run_one(number, inputs, original, lambda w, x: squares(w, x * sizes))

    sizes = dealt(counts.sqrt()[:, None])
    targets = list(map(target, dealt(_gather(routing.original_inputs, tokens)), sizes))
    inputs = dealt(_gather(routing.inputs, tokens))

    def loss(batch: int, tensors: WeightTensors) -> Tensor:
        given, wanted, size = (each[batch].to(matrices.device) for each in (inputs, targets, sizes))
        return ((experts.run_one(number, given, tensors) - wanted) * size).square().sum()

    matrices.tune(own, squares, loss, batches)
