"""Finds the largest inputs of each matrix, and the largest keys and values of each cache."""

import inspect
import math
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from streamq.forward.layer import Layer
from streamq.models.peak_names import KEY_PROJECTIONS, cache_peak_names, input_peak_name
from streamq.models.weights import Weight

# For NaN and infinity, which JSON cannot hold and a maximum can lose. No float32 is as large.
_NOT_FINITE = sys.float_info.max
_CACHE_ARGUMENTS = ("cache", "past_key_values")
_lock = threading.Lock()  # A layer's experts share their names, and may run on several threads.


class ActivationPeaks:
    """An observer. Findings merge by their maximum, so neither order nor repeats matter."""

    def __init__(self) -> None:
        self.found: dict[str, float] = {}

    def __call__(self, weight: Weight, inputs: Tensor) -> None:
        self.record(input_peak_name(weight), inputs)

    def record(self, name: str, values: Tensor) -> None:
        if values.numel() and not values.is_meta:
            low, high = values.detach().aminmax()
            peak = abs(float(high.maximum(-low)))
            self.merge({name: peak if math.isfinite(peak) else _NOT_FINITE})

    def merge(self, found: Mapping[str, float]) -> None:
        with _lock:
            for name, peak in found.items():
                self.found[name] = max(peak, self.found.get(name, 0.0))

    @contextmanager
    def of_cache(self, layer: Layer) -> Iterator[None]:
        """Only for a model whose plan took --kv-cache: others ask more of a cache than this has."""
        with ExitStack() as stack:
            for attention, argument, key_projection in _attentions(layer):
                cache = _Cache(self, *cache_peak_names(key_projection))
                hook = partial(_with_argument, argument, cache)
                stack.enter_context(attention.register_forward_pre_hook(hook, with_kwargs=True))
            yield


@dataclass(frozen=True)
class _Cache:
    """Sees what a real one would, after norms and the rope, and stays empty."""

    peaks: ActivationPeaks
    keys_name: str
    values_name: str

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.peaks.record(self.keys_name, keys)
        self.peaks.record(self.values_name, values)
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 0


def _attentions(layer: Layer) -> Iterator[tuple[nn.Module, str, Weight]]:
    """Each with the name of its argument for a cache, and the weight that makes its keys."""
    for name, parameter in layer.parameters.items():
        path, _, last = name.removesuffix(".weight").rpartition(".")
        if last in KEY_PROJECTIONS:
            module = layer.module.get_submodule(path)
            taken = inspect.signature(module.forward).parameters
            if argument := next((each for each in _CACHE_ARGUMENTS if each in taken), None):
                yield module, argument, parameter.weights[0]


def _with_argument(name: str, value: object, _: nn.Module, args: Any, kwargs: Any) -> Any:
    others = {key: own for key, own in kwargs.items() if key not in _CACHE_ARGUMENTS}
    return args, others | {name: value}
