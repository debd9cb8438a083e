"""The codecs of IQ1, IQ2 and IQ3, and what their searches try.

A change to a search changes bytes, so raise the codecs' version.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamq.codecs.ggml.blocks import TiledCodec
from streamq.codecs.ggml.codebooks import CODEBOOKS, bits_of, candidates, indices, points
from streamq.codecs.ggml.layouts import moves_of, word_and_bit
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.catalog import Kernel
from streamq.codecs.kernels.ggml.geometry import LANES, SHIFT_BY_GROUP, BookPlan, Cells


class BookSearch(NamedTuple):
    centres: tuple[int, ...]  # Of the cells along an axis, in sixteenths of a level.
    cells: Cells
    scouts: tuple[int, ...]  # How many candidates each scouting pass tries,
    count: int  # and the last pass. Each is a multiple of 8.
    plan: BookPlan


_THREE, _EIGHT = Cells(1.0, 0.0, 2.0), Cells(1.0, 0.0, 7.0)
_TO_SEVEN = tuple(range(0, 128, 16))
SEARCHES = {
    "IQ1_S": BookSearch((0, 16, 32), _THREE, (8,), 16, BookPlan(0.0, 1.3, 0.15, 1.0, 1.0)),
    "IQ1_M": BookSearch((0, 16, 32), _THREE, (8,), 16, BookPlan(0.0, 1.3, 0.15, 1.0, 1.0)),
    "IQ2_XXS": BookSearch((0, 16, 32), _THREE, (8,), 16, BookPlan(0.0, 0.8, 0.15, 1.0, 1.0)),
    "IQ2_XS": BookSearch((0, 16, 32), _THREE, (8,), 16, BookPlan(0.0, 0.8, 0.15, 1.0, 1.0)),
    "IQ2_S": BookSearch((0, 16, 32), _THREE, (8,), 16, BookPlan(0.0, 0.8, 0.15, 1.0, 1.0)),
    "IQ3_XXS": BookSearch(_TO_SEVEN, _EIGHT, (8,), 16, BookPlan(0.0, 0.33, 0.1, 1.0, 1.0)),
    "IQ3_S": BookSearch(_TO_SEVEN, _EIGHT, (8,), 16, BookPlan(0.0, 0.33, 0.1, 1.0, 1.0)),
}


@functools.cache
def _form(type_name: str, packing: bool) -> tuple[object, ...]:
    book = CODEBOOKS[type_name]
    size = book.geometry.block_bytes
    pieces = ((field, word_and_bit(*divmod(place, 8), size), 1) for field, place in bits_of(book))
    table = indices(type_name) if packing else points(type_name)
    return book.geometry, book.levels, moves_of(pieces, packing), table


class CodebookCodec(TiledCodec):
    version = 1
    takes_importance = search_is_default = True

    def __init__(self, type_name: str) -> None:
        book = CODEBOOKS[type_name]
        super().__init__(type_name, LANES, book.geometry.group)
        self._shape = book.dimensions, book.geometry.signs >= SHIFT_BY_GROUP
        self.needs_importance = type_name != "IQ3_S"

    def _encoder(self, weighted: bool) -> tuple[Kernel, Sequence[object]]:
        own = SEARCHES[self.type_name]
        table = candidates(self.type_name, own.centres, own.count)
        settings = own.plan, own.cells, table, np.array(own.scouts, np.int64)
        kernel = catalog.codebook_encoder(*self._shape)
        return kernel, (_form(self.type_name, packing=True), settings)

    def _decoder(self) -> tuple[Kernel, Sequence[object]]:
        kernel = catalog.codebook_decoder(*self._shape)
        return kernel, (_form(self.type_name, packing=False),)
