"""What tuning needs beside the forward pass, from shapes alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from streamq.containers.dtypes import Floats
from streamq.engine.chosen_parts import ChosenMatrix
from streamq.forward.devices import GPU_LIBRARIES
from streamq.forward.forward_pass import ForwardPass
from streamq.forward.memory import Batching, choose_batching, measure_activations, weight_bytes
from streamq.methods.tune.experts import BATCH_TOKENS, MOST_TOKENS
from streamq.models.weights import Weight
from streamq.sizes import MiB

# Beside a weight's value: its place, its gradient, two codes, a BF16 copy, and the allocator's.
_EACH_TUNED_WEIGHT = 18
_EACH_OF_THE_LARGEST = 16  # Temporary copies, of one matrix at a time.
_BACKWARD_KERNELS = 48 * MiB


def tuning_batching(
    forward: ForwardPass,
    layers: Mapping[int, Sequence[ChosenMatrix]],
    device: torch.device,
    cap: int,
    reserve: int,
) -> Batching:
    fixed = reserve + _BACKWARD_KERNELS + weight_bytes(forward.layers, forward.ends)
    fixed += max(map(_matrix_bytes, layers.values()))
    fixed += 0 if device.type == "cpu" else GPU_LIBRARIES
    # Both streams have arguments of their own, and gradients double the saved activations.
    needs = replace(forward.needs, working=2 * _saved_bytes(forward), kept=2 * forward.needs.kept)
    state_sets = 5 if any(layer.experts for layer in forward.layers) else 2
    return choose_batching(cap, fixed, needs, len(forward.tokens), state_sets, largest_batch=1)


def _matrix_bytes(matrices: Sequence[ChosenMatrix]) -> int:
    """The most for one expert, or for the rest of the layer."""
    units: Counter[int | None] = Counter()
    for weight in (matrix.weight for matrix in matrices):
        units[weight.expert] += _EACH_TUNED_WEIGHT * math.prod(weight.shape)
        if weight.expert is not None:  # Its tokens, and a batch's activations.
            units[weight.expert] += 4 * (MOST_TOKENS + 4 * BATCH_TOKENS) * max(weight.shape)
    largest = max(math.prod(matrix.weight.shape) for matrix in matrices)
    return max(units.values()) + _EACH_OF_THE_LARGEST * largest


def _saved_bytes(forward: ForwardPass) -> int:
    """For one sequence, by a forward pass that holds no data and keeps what gradients need."""
    with torch.no_grad(), forward.ends.loaded(_ones):
        hidden, calls = forward.ends.enter(forward.batches[0], _ones)
    with torch.enable_grad():
        return measure_activations(
            forward.layers, hidden.detach().requires_grad_(), calls, 0
        ).working


def _ones(weight: Weight, rows: range | None = None) -> Floats:
    return np.ones(weight.shape if rows is None else (len(rows), *weight.shape[1:]), np.float32)
