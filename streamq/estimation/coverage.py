"""What an estimate will cover and cost, from headers alone. It imports no kernel."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from streamq.containers.dtypes import ITEM_SIZES
from streamq.errors import InputError
from streamq.estimation.settings import Settings, is_known, settings_of
from streamq.models.config import read_config
from streamq.models.family import load_family
from streamq.models.matching import match_family
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight
from streamq.sizes import MiB
from streamq.targets.gguf.imatrix_names import ImatrixNames, Slot

VERSION = 1  # Raise it whenever the same weights would give another estimate.
PROBES = 64
WINDOW = 2**21  # The values that a thread reads at once.
MOST_THREADS = 4  # They outrun a disk.

_LIKE_LLAMA = ("granite", "ministral", "mistral")  # They have no family file.
_NOT_MULTIPLIED = (Role.EMBEDDING, Role.HEAD, Role.PARAMETER)
_LOOKED_UP = ("layer_input_embedding",)  # No activation ever meets it.


@dataclass
class Block:
    """A layer, or what lies outside the layers. Its keys are those of the family's file."""

    settings: Settings
    weights: dict[str, list[Weight]] = field(default_factory=lambda: defaultdict(list))
    slots: dict[str, Slot] = field(default_factory=dict)


def blocks_of(model: Model) -> dict[int | None, Block]:
    """Empty unless we know what the model computes: a guess would mislead the search."""
    try:
        return _blocks(model)
    except InputError:
        return {}


def _blocks(model: Model) -> dict[int | None, Block]:
    config, weights = model.config, model.weights
    if not config or not is_known(name := config.family.name):
        return {}
    if name in _LIKE_LLAMA and not config.family.weights:
        config = read_config(config.values, config.path, load_family("llama"))
        weights = match_family(model.checkpoint, config).weights
    elif name in _LIKE_LLAMA or config.family != load_family(name):  # It is the user's own.
        return {}
    blocks = {n: Block(settings_of(name, config, n or 0)) for n in (None, *range(config.layers))}
    keys = {id(spec): key for key, spec in config.family.weights.items()}
    names = ImatrixNames(model)
    for weight in weights:
        if block := blocks.get(weight.layer):  # Prediction layers have none.
            key = keys[id(weight.spec)]
            block.weights[key].append(weight)
            if not weight.expert and key not in _LOOKED_UP and (slot := names.slot_of(weight)):
                block.slots[key] = slot
    return blocks


def estimated_names(model: Model) -> frozenset[str]:
    blocks = blocks_of(model).values()
    return frozenset(slot.name for block in blocks for slot in block.slots.values())


def driver_bytes(model: Model) -> int:
    """The most memory that estimating adds to a process that has loaded its kernels."""
    return max(map(_bytes_for, blocks_of(model).values()), default=0)


def _bytes_for(block: Block) -> int:
    """The factors are measured on layers of the largest models, with a margin."""
    kinds = [weights[0] for weights in block.weights.values()]
    read = [w for w in kinds if len(w.shape) > 1 and w.spec.role not in _NOT_MULTIPLIED]
    widths = (math.prod(w.shape[:-2]) * max(w.shape[-2:]) for w in read)
    activations = 4 * PROBES * max(widths, default=0)
    rows = 4 * sum(slot.matrices * slot.columns for slot in block.slots.values())
    window = min(WINDOW, max((math.prod(w.shape) for w in read), default=0))
    copies = 2 if any(w.is_quantized or w.strides for w in read) else 1
    each_thread = copies * window * max(ITEM_SIZES[w.stored.dtype] for w in read or kinds)
    if experts := block.weights.get("expert_down"):  # Each thread has an expert's activations.
        each_thread += 4 * PROBES * (2 * experts[0].shape[0] + 6 * experts[0].shape[1])
    return 4 * activations + rows + MOST_THREADS * each_thread + 16 * MiB
