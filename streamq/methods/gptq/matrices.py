"""Ties each matrix of the output to the weight that the model runs, whose inputs are its own."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from streamq.containers.folder import Span
from streamq.engine.chosen_parts import ChosenMatrix
from streamq.engine.conversion import Conversion
from streamq.engine.makers import Encode
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight
from streamq.planning.pieces import PIECE_ELEMENTS
from streamq.planning.rounding import WeightKey, key_of
from streamq.recipes.uniform import is_never_a_matrix

MIXING_ROLES = (Role.ATTENTION_O, Role.MIXER_OUT)
OUTPUT_ROLES = (*MIXING_ROLES, Role.MLP_DOWN)  # What they give is added to the hidden states.


class SourcePiece(NamedTuple):
    number: int
    rows: range
    reads: tuple[Span, ...]
    encode: Encode


class Matrix(NamedTuple):
    """All that a worker needs to round it."""

    weight: Weight  # As the output holds it.
    runs_as: WeightKey
    pieces: list[SourcePiece]

    @property
    def numbers(self) -> range:
        return range(self.pieces[0].number, self.pieces[-1].number + 1)


class RunWeights:
    """A target may reorder a weight's rows, cut it in blocks, or keep it joined with others."""

    def __init__(self, model: Model, has_own_head: bool) -> None:
        """Without a head of its own, the output's embedding serves as one, if any is needed."""
        assert model.config
        self.head_layer = model.config.layers
        outer = [weight for weight in model.weights if weight.layer is None]
        self._head = next(
            (w for role in (Role.HEAD, Role.EMBEDDING) for w in outer if w.spec.role is role), None
        )
        is_only_looked_up = has_own_head or _has_no_head(model)
        self._head_roles = (Role.HEAD,) if is_only_looked_up else (Role.HEAD, Role.EMBEDDING)
        self._by_tensor: dict[tuple[str, int | None], list[Weight]] = defaultdict(list)
        for weight in filter(self._is_multiplied, model.weights):
            self._by_tensor[weight.stored.name, weight.expert].append(weight)
            if weight.expert is not None and weight.shape == weight.stored.shape:
                self._by_tensor[weight.stored.name, None].append(weight)  # For plain tensors.

    def _is_multiplied(self, weight: Weight) -> bool:
        role = weight.spec.role
        is_in_a_layer = weight.layer is not None and weight.layer < self.head_layer
        return (
            is_in_a_layer
            and len(weight.shape) == 2
            and not (is_never_a_matrix(role) or role is Role.EMBEDDING)
            and (weight.expert is not None or _has_whole_rows(weight))
        )

    def of(self, weight: Weight) -> Weight | None:
        if len(weight.shape) != 2 or not 0 < weight.shape[1] <= PIECE_ELEMENTS:
            return None
        if (head := self._head) and weight.stored.name == head.stored.name:
            return head if weight.spec.role in self._head_roles else None
        own = self._by_tensor.get((weight.stored.name, weight.expert), [])
        same = (each for each in own if key_of(each) == key_of(weight))
        is_upright = weight.expert is not None or _has_whole_rows(weight)
        alike = (each for each in own if is_upright and each.shape[1] == weight.shape[1])
        return next(same, None) or next(alike, None)

    def layer_of(self, runs_as: Weight) -> int:
        return self.head_layer if runs_as.layer is None else runs_as.layer


def _has_no_head(model: Model) -> bool:
    """As a model for embeddings, or one that classifies."""
    classes = str((model.checkpoint.config or {}).get("architectures"))
    return bool(re.search(r"(?<!LMHead)Model'|Classification'", classes))


def _has_whole_rows(weight: Weight) -> bool:
    """A transposed view has other inputs than the tensor that it is cut from."""
    return not weight.strides or weight.strides[-1] == 1


def to_round(work: Conversion, chosen: ChosenMatrix, runs_as: Weight) -> Matrix:
    """Only once the job has its global scales."""

    def pieces() -> Iterator[SourcePiece]:
        first = 0
        for number in chosen.numbers:
            reads, encode = work.recipe_for(number)
            count = math.prod(encode.cut.shape) // encode.columns
            yield SourcePiece(number, range(first, first + count), reads, encode)
            first += count
        assert first == chosen.weight.shape[0]

    return Matrix(chosen.weight, key_of(runs_as), list(pieces()))
