"""An observer that sums the Hessians of a layer's matrices, once for those that share an input."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from streamq.methods.gptq.hessian import Hessian, HessianSum
from streamq.models.weights import Weight
from streamq.planning.rounding import WeightKey, key_of


class InputHessians:
    def __init__(self, wanted: Collection[WeightKey], device: torch.device) -> None:
        self._wanted, self._device = wanted, device
        self._sums: dict[WeightKey, HessianSum] = {}
        self._leaders: dict[WeightKey, WeightKey] = {}
        # Held until the batch ends, so that no other input can have the same address.
        self._first_inputs: dict[tuple[int, ...], tuple[WeightKey, Tensor]] = {}

    def __call__(self, weight: Weight, inputs: Tensor) -> None:
        self.add(key_of(weight), inputs)

    def add(self, key: WeightKey, inputs: Tensor) -> None:
        if key not in self._wanted:
            return
        if key not in self._leaders:
            shape = inputs.numel(), inputs.shape[-1], inputs.is_contiguous()
            same = (inputs.data_ptr(), inputs._version, *shape)
            self._leaders[key] = self._first_inputs.setdefault(same, (key, inputs))[0]
        if self._leaders[key] == key:
            if key not in self._sums:
                self._sums[key] = HessianSum(inputs.shape[-1], self._device)
            self._sums[key].add(inputs)

    def end_batch(self) -> None:
        self._first_inputs.clear()

    def finished(self) -> Iterator[tuple[list[WeightKey], Hessian]]:
        """Each with the keys that share it. It keeps none that it has given."""
        for leader in list(self._sums):
            keys = [key for key, own in self._leaders.items() if own == leader]
            yield keys, self._sums.pop(leader).finish()
