"""The grids from which the integer search starts.

They were chosen for the least weighted error on rows of Granite 3.1 1B and SmolLM2-135M, with
estimated importance. Other numbers give other bytes, and so need a higher `search_version`.
"""

import functools

import numpy as np

from streamq.codecs.kernels.constants import BIASED, SYMMETRIC, ZERO_POINT
from streamq.containers.dtypes import Floats

# By grid and width: the steps of a group's range that each start clips, or leaves unused if
# negative, and the steps by which it is shifted.
_STARTS = {
    (BIASED, 2): ((0.48, 1.1, 1.48, 1.74, 2.87, 3.14), (0.04, -0.35, 0.41, -0.04, -0.47, 0.34)),
    (BIASED, 3): ((0.22, 0.72, 1.2, 1.42, 2.16, 2.74), (0.05, -0.28, 0.4, 0.04, -0.39, 0.29)),
    (BIASED, 4): (
        (-0.87, 0.18, 0.42, 0.78, 1.11, 1.55, 2.08),
        (-0.5, 0.06, -0.27, 0.32, -0.03, -0.47, 0.26),
    ),
    (BIASED, 5): (
        (-2.3, -1.59, -0.97, 0.04, 0.36, 0.98, 1.6),
        (0.1, -0.25, 0.34, -0.2, 0.27, -0.02, -0.44),
    ),
    (BIASED, 6): ((-3, -1.39, -1.31, -0.09, 0.38, 1.1), (-0.46, 0.48, 0.01, -0.22, 0.22, -0.1)),
    (BIASED, 8): ((-10.76, -6.63, -2.51, -0.3), (-0.45, 0.99, 0.29, -0.6)),
    (SYMMETRIC, 4): ((-1.75, 0.32, 1.57, 2.86, 4.78, 9.31), (0,) * 6),
    (SYMMETRIC, 8): ((-14.76, -10.1, -5.8, -3.3, -0.2), (0,) * 5),
    (ZERO_POINT, 4): (
        (-2.09, -0.7, 0.72, 1.75, 2, 3.7, 5.31),
        (-0.3, -0.15, 0.02, -0.35, 0.62, -0.82, 0.27),
    ),
    (ZERO_POINT, 8): ((-14.76, -8.75, -4.9, -2.25, 1), (-0.43, -0.18, -0.03, 0.09, -0.14)),
}
_MORE_CLIPPED = {32: -0.3, 64: 0, 128: 0.3}  # A longer group has further outliers.


@functools.cache
def starts(grid: int, bits: int, block: int) -> tuple[Floats, int]:
    """Rows of a stretch and a shift, and how often the best fit is rounded and fitted again."""
    clipped, shifts = np.array(_STARTS[grid, bits])
    if grid == BIASED:
        clipped += _MORE_CLIPPED[block]
    rows = np.stack([1 + clipped / (2**bits - 1), shifts], axis=1).astype(np.float32)
    # A fit moves further where codes are few and groups are long.
    return rows, (bits < 4) + (grid == BIASED and bits <= 5 and block == 128)


@functools.cache
def first_starts(bits: int, has_bias: bool) -> Floats:
    """Those of the first search.

    With no bias to move, only the scale can bring a value onto the grid, so it ranges further.
    """
    top, n = 2**bits - 1, np.arange(12)
    # The most steps to leave unused, and the most to clip.
    spare, clipped = (max(0.7, 0.06 * top), 3.5) if has_bias else (max(2, 0.1 * top), 8)
    stretch = (spare + clipped) * (n + 0.5) / n.size - spare
    shift = n * 0.618034 % 1 - 0.5  # The golden ratio spreads them evenly.
    return np.stack([1 + stretch / top, shift], axis=1).astype(np.float32)
