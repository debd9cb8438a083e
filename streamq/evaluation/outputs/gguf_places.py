"""A GGUF file holds each weight where our own GGUF target puts it, as llama.cpp wants it."""

import functools
import math

import numpy as np

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.gguf import ARCHITECTURE
from streamq.evaluation.outputs.places import Finder, MisfitError, Place, key_of, with_shape
from streamq.families.gguf_architecture import architecture_of
from streamq.models.weights import Model, Weight
from streamq.targets.gguf.conversion import arrange


def gguf_finder(output: Checkpoint, model: Model) -> Finder:
    assert output.gguf_metadata
    architecture = architecture_of(model)
    if (found := output.gguf_metadata[ARCHITECTURE].value) != architecture.name:
        raise MisfitError(f"its architecture is {found!r:.60}, not {architecture.name!r}")
    arranged = {
        key_of(weight): (tensor, number)
        for tensor in arrange(model, architecture)
        for number, weight in enumerate(tensor.weights)
    }

    def find(weight: Weight) -> Place:
        tensor, number = arranged[key_of(weight)]
        if not (stored := output.tensors.get(tensor.name)):
            raise MisfitError(f"{tensor.name} is missing")
        start = number * math.prod(weight.shape)
        held = Weight(weight.spec, with_shape(stored, tensor.shape), weight.shape, start)
        by_head = tensor.weights[number].by_head
        order = functools.partial(_paired, by_head[1]) if by_head else None
        return Place((held,), weight.add, order)

    return find


def _paired(half: int, rows: np.ndarray) -> np.ndarray:
    """llama.cpp interleaves the two halves of each head."""
    head, within = np.divmod(rows, 2 * half)
    paired: np.ndarray = head * 2 * half + within % half * 2 + within // half
    return paired
