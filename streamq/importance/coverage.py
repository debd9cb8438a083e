"""What an estimate will cover and cost, from headers alone. It imports no kernel."""

import math

from streamq.containers.dtypes import ITEM_SIZES
from streamq.families.arithmetic.blocks import blocks_of
from streamq.families.arithmetic.layer import PROBES, WINDOW, Block
from streamq.importance.imatrix_names import ImatrixNames, Slot
from streamq.models.roles import Role
from streamq.models.weights import Model
from streamq.sizes import MiB

VERSION = 1  # Raise it whenever the same weights would give another estimate.
MOST_THREADS = 4  # They outrun a disk.
_NOT_MULTIPLIED = (Role.EMBEDDING, Role.HEAD, Role.PARAMETER)


def slots_of(block: Block, names: ImatrixNames) -> dict[str, Slot]:
    return {key: slot for key, own in block.measured.items() if (slot := names.slot_of(own))}


def estimated_names(model: Model) -> frozenset[str]:
    names, blocks = ImatrixNames(model), blocks_of(model).values()
    return frozenset(slot.name for block in blocks for slot in slots_of(block, names).values())


def driver_bytes(model: Model) -> int:
    """The most memory that estimating adds to a process that has loaded its kernels."""
    names = ImatrixNames(model)
    return max((_bytes_for(block, names) for block in blocks_of(model).values()), default=0)


def _bytes_for(block: Block, names: ImatrixNames) -> int:
    """The factors are measured on layers of the largest models, with a margin."""
    kinds = [weights[0] for weights in block.weights.values()]
    read = [w for w in kinds if len(w.shape) > 1 and w.spec.role not in _NOT_MULTIPLIED]
    widths = (math.prod(w.shape[:-2]) * max(w.shape[-2:]) for w in read)
    activations = 4 * PROBES * max(widths, default=0)
    rows = 4 * sum(slot.matrices * slot.columns for slot in slots_of(block, names).values())
    window = min(WINDOW, max((math.prod(w.shape) for w in read), default=0))
    copies = 2 if any(w.is_quantized or w.strides for w in read) else 1
    each_thread = copies * window * max(ITEM_SIZES[w.stored.dtype] for w in read or kinds)
    if experts := block.weights.get("expert_down"):  # Each thread has an expert's activations.
        each_thread += 4 * PROBES * (2 * experts[0].shape[0] + 6 * experts[0].shape[1])
    return 4 * activations + rows + MOST_THREADS * each_thread + 16 * MiB
