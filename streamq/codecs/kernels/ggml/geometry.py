"""What the codecs tell the kernels about a type. This file must not import numba."""

from typing import NamedTuple

LANES = 16  # Blocks in a tile.
BUNDLE = 4  # Blocks of one group that count as one block here. At most 7.
CHUNK = 16  # Bytes of each block that are transposed at once.

# Families: how a code becomes a level, and whether an offset is added to scale * level.
CENTERED, OFFSET, NONLINEAR, MICROSCALED = range(4)

# The rows of an unpacked tile. Each holds a field of every block in its low bits, or four codes,
# one in each byte. Until they are encoded, values fill the rows before the sub-scales.
CODES, SUB_SCALES, SUB_OFFSETS, BLOCK_SCALE, BLOCK_OFFSET = 0, 256, 272, 288, 296
SPARE, TILE_ROWS = 304, 336  # The rows between are for a search to use.


class Geometry(NamedTuple):
    block: int
    block_bytes: int
    group: int  # Values that share a scale.
    low: int  # The range of levels, where they are integers.
    high: int
    bias: int  # A code is the low bits of level + bias.
    sub_low: int = 0  # The same for sub-scales, where a block has several groups.
    sub_high: int = 0
    sub_bias: int = 0


class SearchPlan(NamedTuple):
    """The settings of a search, beside its tables of trials."""

    fits: int  # Least-squares fits of a group: one from each start, and the rest from the best.
    emphasis: float  # A value's weight is 1 + emphasis * (value / its group's peak)^2.
    weighted: bool  # Whether importance multiplies the weights.
