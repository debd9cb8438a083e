"""What an estimate will cover and cost, from headers alone. It imports no kernel."""

from collections import defaultdict
from dataclasses import dataclass, field

from streamq.errors import InputError
from streamq.estimation.settings import Settings, is_known, settings_of
from streamq.models.family import load_family
from streamq.models.weights import Model, Weight
from streamq.sizes import MiB
from streamq.targets.gguf.imatrix_names import ImatrixNames, Slot

VERSION = 1  # Raise it whenever the same weights would give another estimate.
PROBES = 128
WINDOW = 2**21  # The values that a thread reads at once.
MOST_THREADS = 4  # They outrun a disk.


@dataclass
class Block:
    """A layer, or what lies outside the layers. Its keys are those of the family's file."""

    settings: Settings
    weights: dict[str, list[Weight]] = field(default_factory=lambda: defaultdict(list))
    slots: dict[str, Slot] = field(default_factory=dict)


def blocks_of(model: Model) -> dict[int | None, Block]:
    """Empty unless we know what the model computes: a guess would mislead the search."""
    config = model.config
    if not config or not is_known(name := config.family.name) or config.family != load_family(name):
        return {}
    try:
        blocks = {n: Block(settings_of(config, n or 0)) for n in (None, *range(config.layers))}
    except InputError:
        return {}
    keys = {id(spec): key for key, spec in config.family.weights.items()}
    for weight in model.weights:
        if weight.layer in blocks:  # Prediction layers are not.
            blocks[weight.layer].weights[keys[id(weight.spec)]].append(weight)
    for weight, slot in ImatrixNames(model).weights:
        if weight.layer in blocks:
            blocks[weight.layer].slots.setdefault(keys[id(weight.spec)], slot)
    return blocks


def estimated_names(model: Model) -> frozenset[str]:
    blocks = blocks_of(model).values()
    return frozenset(slot.name for block in blocks for slot in block.slots.values())


def driver_bytes(model: Model) -> int:
    """The most memory that estimating adds to a process that has loaded its kernels."""
    return max(map(_bytes_for, blocks_of(model).values()), default=0)


def _bytes_for(block: Block) -> int:
    widest = max(slot.columns for slot in block.slots.values())
    rows = sum(slot.matrices * slot.columns for slot in block.slots.values())
    return 8 * 4 * PROBES * widest + 6 * rows + MOST_THREADS * 4 * WINDOW + 4 * MiB
