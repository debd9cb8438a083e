"""How many sequences make a batch under a memory cap, and whether hidden states go to disk."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import psutil

from streamq.checkpoints.packings.integers import ColumnIntegers
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.engine.runners.machine import default_memory_cap
from streamq.errors import InputError
from streamq.forward.ends import HEAD_ROWS, Ends
from streamq.forward.layer import Layer
from streamq.forward.rehearsal import SequenceNeeds
from streamq.models.weights import Weight
from streamq.sizes import MiB, format_size

DECODER_BYTES = 200 * MiB  # numba and its kernels, where weights are quantized.
_LIBRARIES = 96 * MiB  # The code and buffers that torch's kernels touch once they run.
_FRAGMENTATION = 1.5  # The allocator does not return all that is freed.
_BYTES_FOR_EACH_GROUP = 12  # A float32 scale, and a zero as single bits and as a byte.
_DRIFT = 16 * MiB  # Between runs, in the size of the program.


@dataclass(frozen=True)
class Budget:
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


def choose_budget(
    cap: int | None,
    fixed: int,
    needs: SequenceNeeds,
    sequences: int,
    state_sets: int,
    largest_batch: int,
) -> Budget:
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
    return Budget(batch, spills, room - batch * each)
