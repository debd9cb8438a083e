"""IQ1, IQ2 and IQ3, which store each 4 or 8 values as the index of a point in a fixed codebook.

A value is sign * level * (2 * sub-scale + 1) * the block's F16 unit. IQ1 has no signs, and shifts
its levels up or down in their place.
"""

import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamq.codecs.kernels.ggml.geometry import (
    EVEN_SIGNS,
    FREE_SIGNS,
    INDICES,
    MULTIPLES,
    SHIFT_BY_GROUP,
    SHIFT_BY_POINT,
    SIGNS,
    UNIT,
    BookGeometry,
    Levels,
)

POINTS_FILE = Path(__file__).with_name("codebooks.json")


class Run(NamedTuple):
    """`bits` bits, from bit `shift` up, of `fields` fields, each `step` after the last.

    They follow one another from bit `start` of the block. With `each`, only so many do, and the
    next begin `stride` bits after those did.
    """

    first: int
    fields: int
    bits: int
    start: int
    each: int = 256
    stride: int = 0
    shift: int = 0
    step: int = 1


class Codebook(NamedTuple):
    dimensions: int
    levels: Levels
    geometry: BookGeometry
    runs: tuple[Run, ...]

    @property
    def level_bits(self) -> int:
        return 2 if self.dimensions == 8 else 3


_UNIT = Run(UNIT, 1, 16, 0)
_TWO_BITS, _ONE_BIT = Levels(1.0, 17 / 8, 1 / 8), Levels(-7 / 8, 1.0, 0.0)

CODEBOOKS = {
    "IQ1_S": Codebook(
        8,
        _ONE_BIT,
        BookGeometry(50, 32, 7, SHIFT_BY_GROUP),
        (
            _UNIT,
            Run(INDICES, 32, 8, 16),
            Run(INDICES, 32, 3, 272, 4, 16, shift=8),
            Run(MULTIPLES, 8, 3, 284, 1, 16),
            Run(SIGNS, 8, 1, 287, 1, 16, step=4),
        ),
    ),
    "IQ1_M": Codebook(
        8,
        _ONE_BIT,
        BookGeometry(56, 16, 7, SHIFT_BY_POINT),
        (
            Run(INDICES, 32, 8, 0),
            Run(INDICES, 32, 3, 256, 1, 4, shift=8),
            Run(SIGNS, 32, 1, 259, 1, 4),
            Run(MULTIPLES, 16, 3, 384, 4, 16),
            *(Run(UNIT, 1, 4, 396 + 16 * n, shift=4 * n) for n in range(4)),
        ),
    ),
    "IQ2_XXS": Codebook(
        8,
        _TWO_BITS,
        BookGeometry(66, 32, 15, EVEN_SIGNS),
        (
            _UNIT,
            Run(INDICES, 32, 8, 16, 4, 64),
            Run(SIGNS, 32, 7, 48, 4, 64),
            Run(MULTIPLES, 8, 4, 76, 1, 64),
        ),
    ),
    "IQ2_XS": Codebook(
        8,
        _TWO_BITS,
        BookGeometry(74, 16, 15, EVEN_SIGNS),
        (
            _UNIT,
            Run(INDICES, 32, 9, 16, 1, 16),
            Run(SIGNS, 32, 7, 25, 1, 16),
            Run(MULTIPLES, 16, 4, 528),
        ),
    ),
    "IQ2_S": Codebook(
        8,
        _TWO_BITS,
        BookGeometry(82, 16, 15, FREE_SIGNS),
        (
            _UNIT,
            Run(INDICES, 32, 8, 16),
            Run(SIGNS, 32, 8, 272),
            Run(INDICES, 32, 2, 528, shift=8),
            Run(MULTIPLES, 16, 4, 592),
        ),
    ),
    "IQ3_XXS": Codebook(
        4,
        Levels(1.0, 2.0, 0.5),
        BookGeometry(98, 32, 15, EVEN_SIGNS),
        (
            _UNIT,
            Run(INDICES, 64, 8, 16),
            Run(SIGNS, 32, 7, 528, 4, 32),
            Run(MULTIPLES, 8, 4, 556, 1, 32),
        ),
    ),
    "IQ3_S": Codebook(
        4,
        Levels(1.0, 2.0, 0.0),
        BookGeometry(110, 32, 15, FREE_SIGNS),
        (
            _UNIT,
            Run(INDICES, 64, 8, 16),
            Run(INDICES, 64, 1, 528, shift=8),
            Run(SIGNS, 32, 8, 592),
            Run(MULTIPLES, 8, 4, 848),
        ),
    ),
}


def bits_of(book: Codebook) -> Iterator[tuple[tuple[int, int], int]]:
    """Each bit's field and place there, and its place in the block."""
    for run in book.runs:
        for number, bit in itertools.product(range(run.fields), range(run.bits)):
            batch, within = divmod(number, run.each)
            place = run.start + batch * run.stride + within * run.bits + bit
            yield (run.first + number * run.step, run.shift + bit), place


@functools.cache
def points(type_name: str) -> NDArray[np.uint16]:
    """Each has the numbers of its levels, the first in the lowest bits."""
    known = json.loads(POINTS_FILE.read_bytes())  # scripts/write_codebooks.py writes it.
    return np.array(known[type_name.replace("IQ1_M", "IQ1_S")], np.uint16)


@functools.cache
def indices(type_name: str) -> NDArray[np.uint16]:
    """The reverse of `points`."""
    table = np.zeros(2**16, np.uint16)
    table[points(type_name)] = np.arange(len(points(type_name)))
    return table


@functools.cache
def candidates(type_name: str, centres: tuple[int, ...], count: int) -> NDArray[np.uint16]:
    """For each cell, the `count` points nearest to its centre, the nearest first.

    A cell has one of `centres`, in sixteenths of a level, on each axis. The first axis counts
    fastest. Whole numbers make the table the same on every machine.
    """
    book, own = CODEBOOKS[type_name], points(type_name).astype(np.int32)
    by_axis = [
        np.square(np.array(centres, np.int32)[:, None] - 16 * level) * np.int32(own.size)
        for axis in range(book.dimensions)
        for level in [own >> book.level_bits * axis & 2**book.level_bits - 1]
    ]
    first, second = (
        functools.reduce(lambda sums, axis: (axis[:, None] + sums).reshape(-1, own.size), half)
        for half in (by_axis[: book.dimensions // 2], by_axis[book.dimensions // 2 :])
    )
    first += np.arange(own.size, dtype=np.int32)  # It breaks ties, and names the point.
    nearest = (np.sort(np.partition(first + rest, count)[:, :count]) for rest in second)
    return np.concatenate([points(type_name)[keys % own.size] for keys in nearest])
