"""Measures what a sequence needs by running every layer on the meta device, which holds no data."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from streamq.forward.layer import Call, Layer
from streamq.models.weights import Weight

_COPIES_BEFORE_THE_LAYERS = 5  # Embeddings are read, joined, looked up, scaled and summed.
_ONE_VALUE = torch.empty((), device="meta")


@dataclass(frozen=True)
class SequenceNeeds:
    """In bytes, for one sequence."""

    state: int  # Its hidden states.
    working: int  # The most activations that are alive at once, within a layer.
    kept: int  # What the layers' arguments hold for it, for the whole pass.


class _LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(_tensors((args, kwargs)))
        if len({tensor.is_meta for tensor in given}) > 1:  # Masks and buffers are real.
            args, kwargs = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs))
            given = list(_tensors((args, kwargs)))
        result = func(*args, **(kwargs or {}))
        old = [tensor.untyped_storage() for tensor in given]
        for storage in (tensor.untyped_storage() for tensor in _tensors(result)):
            if not any(storage is each for each in old):
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _tensors(tree: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def argument_tensors(calls: Sequence[Call]) -> list[Tensor]:
    return list(_tensors([(call.args, call.kwargs) for call in calls]))


def rehearse(
    layers: Sequence[Layer], hidden: Tensor, calls: Sequence[Call], own_arguments: int
) -> SequenceNeeds:
    """`hidden` and `calls` are for one sequence. The calls are of no use afterwards."""
    live, hidden = _LiveBytes(), hidden.to("meta")
    for layer, call in zip(layers, calls, strict=True):
        with layer.loaded(_stand_in), live:
            layer(hidden, call)
    entering = _COPIES_BEFORE_THE_LAYERS * (hidden.nbytes + own_arguments)
    working = max(live.peak + hidden.nbytes, entering)
    return SequenceNeeds(hidden.nbytes, working, own_arguments + live.now)


def _stand_in(weight: Weight) -> Tensor:
    """A view, so that it does not count as an activation."""
    return _ONE_VALUE.expand(weight.shape)
