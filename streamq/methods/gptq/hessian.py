"""The second moments H of a matrix's inputs, and the feedback that follows from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from streamq.codecs.feedback import Columns
from streamq.containers.dtypes import Floats

_PANEL = 256  # Columns, at least. Only panels that reach the lower triangle are multiplied.
_MOST_PANELS = 16
# Another text has other correlations, so each column gains these shares of its own mean square
# and of the median one; the latter more, with few tokens for its columns.
_OWN_DAMPING, _MEDIAN_DAMPING, _DAMPING_BY_COLUMNS = 0.1, 0.2, 0.5
# An expert's inner values are sparse, and another text wakes others. With no more damping,
# feedback measured worse there than none.
_INNER_DAMPING = 0.6
# What a layer's statistics count for beside an expert's own: in tokens for each column, and in
# tokens for the diagonal.
_PRIOR_BY_COLUMNS, _PRIOR_FOR_DIAGONAL = 1.0, 64


class NotFiniteError(ArithmeticError):
    pass


@dataclass(frozen=True)
class Hessian:
    mean: Tensor  # Of x x^T, on the CPU.
    tokens: float  # How many independent ones it is worth.
    is_of_inner_values: bool = False  # Of a routed expert.

    def borrowing_from(self, layer: "Hessian") -> "Hessian":
        """Correlations need many more tokens than sizes do, so the layer's get this one's sizes."""
        own, lent = self.mean.diagonal(), layer.mean.diagonal()
        sizes = torch.lerp(own, lent, _PRIOR_FOR_DIAGONAL / (_PRIOR_FOR_DIAGONAL + self.tokens))
        scale = torch.where(lent > 0, sizes / lent, 0).sqrt()
        borrowed = min(_PRIOR_BY_COLUMNS * len(own), layer.tokens)
        prior = (layer.mean * scale).mul_(scale[:, None])
        return Hessian(
            prior.lerp_(self.mean, self.tokens / (self.tokens + borrowed)), self.tokens + borrowed
        )

    def damped_diagonal(self) -> Tensor:
        diagonal = self.mean.diagonal()
        if not diagonal.isfinite().all():
            raise NotFiniteError
        if not (live := diagonal[diagonal > 0]).numel():
            return torch.ones_like(diagonal)
        share = _MEDIAN_DAMPING + _INNER_DAMPING * self.is_of_inner_values
        share += _DAMPING_BY_COLUMNS * len(diagonal) / max(self.tokens, 1)
        floor = max(share * float(live.median()), 1e-12 * float(live.max()), 1e-30)
        return diagonal * (1 + _OWN_DAMPING) + floor


class HessianSum:
    def __init__(self, columns: int, device: torch.device) -> None:
        self._sum = torch.zeros(columns, columns, device=device)
        self._panel = max(_PANEL, -(-columns // _MOST_PANELS))
        self._weight = self._squared_weight = 0.0

    def add(self, inputs: Tensor, sizes: Tensor | None = None) -> None:
        """Each token counts by the square of its size."""
        inputs = inputs.reshape(-1, len(self._sum))
        weights = torch.ones(len(inputs)) if sizes is None else sizes.square()
        self._weight += float(weights.sum())
        self._squared_weight += float(weights.square().sum())
        if sizes is not None:
            inputs = inputs * sizes[:, None]
        for start in range(0, len(self._sum), self._panel):
            panel = slice(start, start + self._panel)
            self._sum[panel, : panel.stop].addmm_(inputs[:, panel].T, inputs[:, : panel.stop])

    def finish(self) -> Hessian:
        """It gives up its memory to the result."""
        mean = self._sum.cpu().div_(self._weight or 1.0)
        for start in range(self._panel, len(mean), self._panel):
            panel = slice(start, start + self._panel)
            mean[:start, panel] = mean[panel, :start].T
        del self._sum
        return Hessian(mean, self._weight**2 / (self._squared_weight or 1.0))


@dataclass(frozen=True)
class Feedback:
    order: Columns  # In which the columns are rounded: the most important first.
    shares: Tensor  # [n, k], in that order: how much of column k's error goes to column n.
    importance: Floats  # Of each column, for the search of scales.


def feedback_from(hessian: Hessian, joint: int, places: Columns | None = None) -> Feedback:
    """`joint` columns are rounded at once. `places` gives each column's own in the Hessian."""
    diagonal = hessian.damped_diagonal()
    source = torch.arange(len(diagonal)) if places is None else torch.from_numpy(places)
    importance = diagonal[source]
    ranks = importance.view(-1, joint).sum(1).argsort(descending=True, stable=True)
    order = (joint * ranks[:, None] + torch.arange(joint)).flatten()
    shares = _factor(hessian.mean, diagonal, source[order])
    if joint == 1:
        shares /= shares.diagonal().clone()[:, None]
    for start in range(joint, len(shares) if joint > 1 else 0, joint):
        own = slice(start, start + joint)
        shares[own, :start] = torch.linalg.solve_triangular(
            shares[own, own], shares[own, :start], upper=False
        )
    return Feedback(order.numpy(), shares, importance.numpy())


def times_inverse(rows: Tensor, hessian: Hessian) -> Tensor:
    """`rows` times the inverse of the damped Hessian."""
    factor = _factor(hessian.mean, hessian.damped_diagonal(), torch.arange(len(hessian.mean)))
    rows = torch.linalg.solve_triangular(factor, rows, upper=False, left=False)
    solved: Tensor = torch.linalg.solve_triangular(factor.T, rows, upper=True, left=False)
    return solved


def _factor(mean: Tensor, diagonal: Tensor, order: Tensor) -> Tensor:
    """The lower triangular M with M^T M = H in that order. Its rows give shares, with no inverse.

    It is Cholesky's method from the last column up. By panels, most of it is products, which are
    twice as fast as LAPACK. Where float32 would be multiplied in BF16, they are in float64.
    """
    size = len(order)
    exact = torch.float32 if torch.get_float32_matmul_precision() == "highest" else torch.float64
    factor = torch.zeros(size, size)
    for stop in range(size, 0, -_PANEL):
        own = slice(max(0, stop - _PANEL), stop)
        panel = torch.from_numpy(mean[order[own]].numpy().take(order[:stop].numpy(), axis=1))
        panel[:, own].diagonal().copy_(diagonal[order[own]])
        panel -= factor[stop:, own].T.to(exact) @ factor[stop:, :stop].to(exact)
        factor[own, own] = corner = torch.linalg.cholesky(panel[:, own].flip(0, 1)).T.flip(0, 1)
        rest = panel[:, : own.start]
        factor[own, : own.start] = torch.linalg.solve_triangular(corner.T, rest, upper=True)
    return factor
