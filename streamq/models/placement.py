"""Where a weight lies in the tensor that a name matched."""

import math
from enum import Enum, auto
from typing import NamedTuple

from streamq.containers.dtypes import Shape
from streamq.models.config import ModelConfig
from streamq.models.family import WeightSpec


class Spelling(Enum):
    OWN = auto()
    FUSED = auto()
    FUSED_TRANSPOSED = auto()
    MLX = auto()  # As mlx-lm's model holds it: stacked, with every transform applied.


class Placement(NamedTuple):
    shape: Shape
    stored_shape: Shape
    start: int = 0
    strides: Shape | None = None
    expert_stride: int | None = None  # Where the tensor holds every expert.


def place(
    config: ModelConfig, spec: WeightSpec, spelling: Spelling, layer: int | None
) -> Placement:
    shape = config.shape_of(spec, layer)
    size = math.prod(shape)
    if spelling is Spelling.MLX and spec.per_expert:
        return Placement(shape, (config.experts, *shape), expert_stride=size)
    if spelling is Spelling.OWN and spec.view:
        return Placement(shape, *config.family.logic.view(spec.view, config.at(layer)))
    if spelling in (Spelling.OWN, Spelling.MLX):
        return Placement(shape, shape)

    halves, half = (1, 0) if spec.half is None else (2, spec.half)
    rows, *rest = shape
    first_row, row_step = (half, 2) if spec.interleaved else (half * rows, 1)
    if spelling is Spelling.FUSED_TRANSPOSED:
        stored = (config.experts, *rest, halves * rows)
        return Placement(shape, stored, first_row, (row_step, halves * rows), halves * size)
    row_size = math.prod(rest)
    strides = (row_step * row_size, *[1] * len(rest)) if spec.interleaved else None
    stored = (config.experts, halves * rows, *rest)
    return Placement(shape, stored, first_row * row_size, strides, halves * size)
