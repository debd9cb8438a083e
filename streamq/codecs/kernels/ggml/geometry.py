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


# Codebook types. Each 8 values have any signs, or an even number of minus signs. Or they have
# none, and their levels are lowered by SHIFT or not: all of a group's together, or each 8.
FREE_SIGNS, EVEN_SIGNS, SHIFT_BY_GROUP, SHIFT_BY_POINT = range(4)
SHIFT = 0.25
BOOK_BLOCK = 256
# The rows of their fields. A shift takes the place of the signs.
INDICES, SIGNS, MULTIPLES, UNIT, FIELD_ROWS = 0, 64, 96, 112, 113
MOST_CANDIDATES = 256  # Of all the points of a group together.


class BookGeometry(NamedTuple):
    block_bytes: int
    group: int  # Values that share a sub-scale.
    top: int  # The largest sub-scale.
    signs: int


class Levels(NamedTuple):
    """Level n is lowest + n * step, and the highest has `extra` more."""

    lowest: float
    step: float
    extra: float


class Cells(NamedTuple):
    """On each axis, a value of n levels is in cell round(n * gain + offset), up to `top`."""

    gain: float
    offset: float
    top: float


class BookPlan(NamedTuple):
    start: float  # The first guess of a group's scale, over its root mean square.
    spacing: float  # The ratio between the four scales that a scouting pass tries.
    headroom: float  # The largest multiple of the unit, over the largest scale that was found.
    # An error counts sqrt(1 + emphasis * z^4) times, where z is the value over its block's root
    # mean square. Outliers serve rare, huge inputs, which a mean over tokens hardly shows.
    emphasis: float = 0.05
    # The unit of least error shrinks the weights, and that bias adds up through the layers.
    # This much of the way, the stored unit goes to the one that shrinks nothing.
    unbiasing: float = 0.15
