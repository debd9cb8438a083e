"""The descent itself, for any matrices and any loss."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from streamq.methods.tune.grids import Grid

_PASSES = 3  # A step takes as many batches as it needs for all of them to be seen this often,
_MOST_IN_STEP = 8  # but no more than this.
_REACH = 0.35  # In codes, that all steps together can move a weight. More only fits the text.

# From a batch's number and the values of each grid.
Loss = Callable[[int, Sequence[Tensor]], Tensor]


def descend(grids: Sequence[Grid], loss: Loss, batches: int, iters: int) -> None:
    """Leaves each grid with its best step kept, which is the start if none beat that."""
    values = [grid.round() for grid in grids]
    _keep(grids)
    # Batches differ more than steps do, so a step is judged by the start's loss on its own ones.
    with torch.no_grad():
        at_start = [float(loss(batch, values)) for batch in range(batches)]
    best = 1.0
    for step, drawn in enumerate(_draws(batches, iters + 1)):
        total = _accumulate(loss, drawn, values)
        if total < best * (before := sum(at_start[batch] for batch in drawn)):
            best = total / before
            _keep(grids)
        if step == iters or not math.isfinite(total):
            return
        distance = 2 * _REACH * (1 - step / iters) / iters
        for place, grid in enumerate(grids):
            if (gradient := values[place].grad) is not None:
                grid.descend(gradient.nan_to_num_(0.0), distance)
            values[place] = grid.round()


def _keep(grids: Iterable[Grid]) -> None:
    for grid in grids:
        grid.keep()


def _accumulate(loss: Loss, drawn: Iterable[int], values: Sequence[Tensor]) -> float:
    total = 0.0
    with torch.enable_grad():
        for batch in drawn:
            found = loss(batch, [each.requires_grad_() for each in values])
            if found.requires_grad:
                torch.autograd.backward(found)
            total += float(found.detach())
    return total


def _draws(batches: int, steps: int) -> Iterator[list[int]]:
    size = min(batches, _MOST_IN_STEP, math.ceil(_PASSES * batches / steps))
    random = np.random.default_rng(0)
    waiting: list[int] = []
    for _ in range(steps):
        if len(waiting) < size:
            waiting += random.permutation(batches).tolist()
        yield waiting[:size]
        del waiting[:size]
