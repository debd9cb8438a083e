"""A GGUF file holds each weight where our own GGUF target puts it, as llama.cpp wants it."""

import functools
import math

import numpy as np

from streamq.models.checkpoint import Checkpoint
from streamq.models.gguf_checkpoint import ARCHITECTURE
from streamq.models.weights import Model, Weight
from streamq.quality.outputs.places import Finder, MisfitError, Place, key_of, with_shape
from streamq.targets.gguf.architectures.architecture import architecture_of
from streamq.targets.gguf.architectures.tensors import arrange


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
        return Place((held,), weight.add, by_head and functools.partial(_paired, by_head[1]))

    return find


def _paired(half: int, rows: np.ndarray) -> np.ndarray:
    """llama.cpp interleaves the two halves of each head."""
    head, within = np.divmod(rows, 2 * half)
    paired: np.ndarray = head * 2 * half + within % half * 2 + within // half
    return paired
