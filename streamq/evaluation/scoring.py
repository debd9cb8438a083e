"""Compares a model's predictions with its source's, a tile of logits at a time."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from streamq.errors import InputError
from streamq.forward.forward_pass import ForwardPass, PassProgress
from streamq.forward.states import States
from streamq.models.weights import WeightValues
from streamq.results import Progress, Scores

STATE_SETS = 2  # The source's, and an output's.
_TILE_TOKENS = 256
_LARGEST_LOSS = 700  # Beyond it, perplexity would overflow.

# Some of the tokens, some of the vocabulary, and their logits.
_Tile = tuple[slice, range, Tensor]


class _Predictions:
    """What is known of each token's distribution once all its tiles are added."""

    def __init__(self, tokens: np.ndarray) -> None:
        self._shape = tokens.shape
        self._next = np.roll(tokens, -1, axis=1).reshape(-1)
        self._next_logit = np.zeros(tokens.size)
        self._best_logit = np.full(tokens.size, -np.inf)
        self.best = np.zeros(tokens.size, np.int64)
        self.log_total = np.full(tokens.size, -np.inf)

    def add(self, span: slice, rows: range, logits: Tensor) -> None:
        values = logits.numpy()
        best = values.argmax(axis=1)
        peak = values[np.arange(len(best)), best]
        total = (logits - torch.from_numpy(peak)[:, None]).exp_().sum(1).double().numpy()
        self.log_total[span] = np.logaddexp(self.log_total[span], peak + np.log(total))
        better = peak > self._best_logit[span]
        self._best_logit[span][better] = peak[better]
        self.best[span][better] = rows.start + best[better]
        wanted = self._next[span] - rows.start
        here = np.flatnonzero((wanted >= 0) & (wanted < len(rows)))
        self._next_logit[span][here] = values[here, wanted[here]]

    @property
    def perplexity(self) -> float:
        """A sequence's last token has no next one."""
        losses = (self.log_total - self._next_logit).reshape(self._shape)[:, :-1]
        return math.exp(min(losses.mean(), _LARGEST_LOSS))


class Reference:
    """The source's pass, kept so that any number of outputs can be scored against it."""

    @np.errstate(all="ignore")
    def __init__(
        self, forward: ForwardPass, values: WeightValues, progress: Progress | None = None
    ):
        self.forward, self.model, self.values = forward, forward.model, values
        self._progress = progress
        shown = PassProgress(forward, "source", progress)
        self._inputs = forward.head_inputs(values, shown.after)
        self._predictions = _Predictions(forward.tokens)
        # Where memory allows, keeping them saves a product with the head for each output.
        shape = forward.ends.head.shape[0], forward.tokens.size
        room = (
            torch.empty(math.prod(shape)) if 4 * math.prod(shape) < forward.batching.spare else None
        )
        self._kept: list[_Tile] = []
        for span, rows, logits in self._tiles(self._inputs, values):
            self._predictions.add(span, rows, logits)
            if room is not None:
                own, room = room[: logits.numel()], room[logits.numel() :]
                self._kept.append((span, rows, own.view_as(logits).copy_(logits)))
        if not np.isfinite(self._predictions.log_total).all():
            raise InputError(
                f"{self.model.checkpoint.source.locate()} gives logits that are NaN or infinite. "
                "Check its weights and its config."
            )
        self.perplexity = self._predictions.perplexity
        shown.finish()

    @np.errstate(all="ignore")
    def score(
        self, values: WeightValues, head: WeightValues | None = None, stage: str = "output"
    ) -> Scores | None:
        """None if its logits are not finite. `head` serves where a tied head has its own copy."""
        forward, source = self.forward, self._predictions
        shown = PassProgress(forward, stage, self._progress)
        tiles = self._tiles(forward.head_inputs(values, shown.after), head or values)
        source_tiles = self._kept or self._tiles(self._inputs, self.values)
        own = _Predictions(forward.tokens)
        shift = torch.from_numpy(source.log_total).float()[:, None]
        gap, mass = torch.zeros(2, forward.tokens.size, dtype=torch.float64)
        for (span, rows, logits), (_, _, expected) in zip(tiles, source_tiles, strict=True):
            own.add(span, rows, logits)
            chances = (expected - shift[span]).exp_()
            mass[span] += chances.sum(1)
            gap[span] += chances.mul_(expected - logits).sum(1)
        shown.finish()
        # The sum of p (log p - log q), with both logarithms split into logit and normalizer.
        divergence = (gap / mass).numpy() + own.log_total - source.log_total
        if not np.isfinite(divergence).all():
            return None
        # The tokens of a sequence err together, so the sequences are the samples.
        means = divergence.reshape(forward.tokens.shape).mean(axis=1)
        error = float(means.std(ddof=1)) / math.sqrt(len(means)) if len(means) > 1 else None
        agreement = float((own.best == source.best).mean())
        return Scores(float(means.mean()), error, agreement, own.perplexity, means.tolist())

    def _tiles(self, inputs: States, values: WeightValues) -> Iterator[_Tile]:
        ends = self.forward.ends
        for rows, head in ends.head_slices(values):
            start = 0
            for batch in inputs:
                for part in torch.split(batch.flatten(0, 1), _TILE_TOKENS):
                    yield slice(start, start + len(part)), rows, ends.logits(part, head)
                    start += len(part)
