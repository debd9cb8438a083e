"""What a forward pass needs of memory, and so its batch size and whether its states go to disk."""

import ctypes
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from streamq.checkpoints.packings.integers import ColumnIntegers
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.engine.runners.machine import default_memory_cap
from streamq.errors import InputError
from streamq.forward.ends import HEAD_ROWS, Ends
from streamq.forward.layer import Call, Layer
from streamq.models.weights import Weight
from streamq.sizes import MiB, format_size

_COPIES_BEFORE_THE_LAYERS = 5  # Embeddings are read, joined, looked up, scaled and summed.
_ONE_VALUE = torch.empty((), device="meta")
DECODER_BYTES = 200 * MiB  # numba and its kernels, where weights are quantized.
_LIBRARIES = 96 * MiB  # The code and buffers that torch's kernels touch once they run.
_FRAGMENTATION = 1.5  # The allocator does not return all that is freed.
_BYTES_FOR_EACH_GROUP = 12  # A float32 scale, and a zero as single bits and as a byte.
_DRIFT = 16 * MiB  # Between runs, in the size of the program.


def release_freed_memory() -> None:
    """glibc keeps what is freed between small tensors that live on, which doubles a long pass's."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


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


def measure_activations(
    layers: Sequence[Layer], hidden: Tensor, calls: Sequence[Call], own_arguments: int
) -> SequenceNeeds:
    """Runs every layer on the meta device, which holds no data.

    `hidden` and `calls` are for one sequence. The calls are of no use afterwards.
    """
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


@dataclass(frozen=True)
class Batching:
    batch: int  # Sequences.
    spills: bool
    spare: int  # Bytes under the cap that the pass does not need.


def weight_bytes(layers: Sequence[Layer], ends: Ends, sliced: Iterable[Weight] = ()) -> int:
    """The most that weights take at once. Rows of the `sliced` ones are read for the ends."""
    outer = _loading([w for parameter in ends.parameters.values() for w in parameter.weights])
    in_layers = (
        _loading([w for parameter in layer.parameters.values() for w in parameter.weights])
        + (_loading(layer.experts.each[0].weights) if layer.experts else 0)
        for layer in layers
    )
    head_slices = 6 * 4 * HEAD_ROWS * ends.head.shape[1]  # Of two models, and the last two.
    reading = max(map(_reading_rows, sliced), default=0)
    return max(outer + reading, head_slices + reading, *in_layers)


def _reading_rows(weight: Weight) -> int:
    """GPTQ's layout is read whole for any row, and all its scales and zeros are widened."""
    stored = weight.stored
    if not isinstance(stored, PackedTensor) or not isinstance(stored.packing, ColumnIntegers):
        return 0
    return stored.size + _BYTES_FOR_EACH_GROUP * math.prod(stored.parts[1].shape)


def _loading(weights: Iterable[Weight]) -> int:
    """In float32. While one is read, its stored and decoded forms are there too."""
    sizes = [4 * math.prod(weight.shape) for weight in weights]
    return sum(sizes) + 2 * max(sizes, default=0)


class SmallCapError(InputError):
    def __init__(self, message: str, smallest_mib: int = 0) -> None:
        super().__init__(message)
        self.smallest_mib = smallest_mib


def choose_batching(
    cap: int | None,
    fixed: int,
    needs: SequenceNeeds,
    sequences: int,
    state_sets: int,
    largest_batch: int,
) -> Batching:
    """`fixed` is what the pass adds to this process, however large a batch is."""
    program = psutil.Process().memory_info().rss
    cap = cap or program + default_memory_cap()
    each = math.ceil(_FRAGMENTATION * needs.working)
    room = cap - program - _LIBRARIES - fixed - sequences * needs.kept
    if room < each:
        smallest = -(-(cap - room + each + _DRIFT) // MiB)
        raise SmallCapError(
            f"This pass cannot run in {format_size(cap)} of memory, of which torch and the program "
            f"take {format_size(program)}. The smallest cap that it can keep is "
            f"--memory {smallest}MiB.",
            smallest,
        )
    wanted = min(largest_batch, sequences)
    states = math.ceil(_FRAGMENTATION * state_sets * sequences * needs.state)
    # Large batches come first: a layer's experts are read again for each one.
    spills = room - states < max(1, min(wanted, room // each // 2)) * each
    room -= 0 if spills else states
    batches = -(-sequences // min(wanted, room // each))
    batch = -(-sequences // batches)
    return Batching(batch, spills, room - batch * each)
