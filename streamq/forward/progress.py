"""A pass's progress, as the source's bytes in the layers that are done."""

import itertools
import math
from collections.abc import Iterable

from streamq.forward.layer import Layer
from streamq.forward.runner import Runner
from streamq.models.weights import Weight
from streamq.results import Progress


def stored_bytes(weights: Iterable[Weight]) -> int:
    return round(sum(math.prod(weight.shape) * weight.source_bits for weight in weights) / 8)


class PassProgress:
    def __init__(self, runner: Runner, stage: str, progress: Progress | None, first: int = 0):
        sizes = [stored_bytes(layer.weights) for layer in runner.layers]
        self._done = [0, *itertools.accumulate([*sizes, stored_bytes([runner.ends.head])])]
        self._stage, self._progress = stage, progress
        self._show(first)

    def after(self, layer: Layer) -> None:
        self._show(layer.index + 1)

    def finish(self) -> None:
        self._show(-1)

    def _show(self, step: int) -> None:
        if self._progress:
            self._progress(self._stage, self._done[step], self._done[-1])
