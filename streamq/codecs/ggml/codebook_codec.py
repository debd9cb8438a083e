"""The codecs of IQ1, IQ2 and IQ3, and what their searches try.

A change to a search changes bytes, so raise the codecs' version.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamq.codecs.ggml.blocks import TiledCodec
from streamq.codecs.ggml.codebooks import CODEBOOKS, bits_of, candidates, indices, points
from streamq.codecs.ggml.layouts import moves_of, word_and_bit
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.catalog import Kernel
from streamq.codecs.kernels.ggml.geometry import LANES, SHIFT_BY_GROUP, BookPlan, Cells


class BookSearch(NamedTuple):
    centres: tuple[int, ...]  # Of the cells along an axis, in sixteenths of a level.
    cells: Cells
    scouts: tuple[int, ...]  # How many candidates each scouting pass tries: a multiple of 8.
    plan: BookPlan


_THREE, _EIGHT = (-3, 16, 32), (-4, 15, 31, 47, 63, 79, 95, 111)
_CANDIDATES = 16  # Of the last pass. Twice as many lower the error by only about 1%.
SEARCHES = {
    "IQ1_S": BookSearch((-3, 16, 35), Cells(1.0, 0.0, 2.0), (8,), BookPlan(1.6, 0.17, 1.0)),
    "IQ1_M": BookSearch((-2, 16, 33), Cells(1.05, 0.0, 2.0), (8,), BookPlan(1.43, 0.19, 1.0)),
    "IQ2_XXS": BookSearch(_THREE, Cells(1.15, 0.0, 2.0), (8,), BookPlan(0.66, 0.35, 1.08)),
    "IQ2_XS": BookSearch(_THREE, Cells(1.2, -0.1, 2.0), (8,), BookPlan(0.68, 0.23, 1.06)),
    "IQ2_S": BookSearch(_THREE, Cells(1.05, -0.05, 2.0), (8,), BookPlan(0.68, 0.23, 1.09)),
    "IQ3_XXS": BookSearch(_EIGHT, Cells(1.1, 0.0, 7.0), (16, 16), BookPlan(0.315, 0.18, 1.0)),
    "IQ3_S": BookSearch(_EIGHT, Cells(1.0, 0.0, 7.0), (16, 16), BookPlan(0.28, 0.18, 1.0)),
}


@functools.cache
def _moves(type_name: str, packing: bool) -> NDArray[np.uint32]:
    book = CODEBOOKS[type_name]
    size = book.geometry.block_bytes
    pieces = ((field, word_and_bit(*divmod(place, 8), size), 1) for field, place in bits_of(book))
    return moves_of(pieces, packing)


def _form(type_name: str, packing: bool) -> tuple[object, ...]:
    book, table = CODEBOOKS[type_name], indices(type_name) if packing else points(type_name)
    return book.geometry, book.levels, _moves(type_name, packing), table


class CodebookCodec(TiledCodec):
    version = 1
    takes_importance = search_is_default = overfits_imatrix = True

    def __init__(self, type_name: str) -> None:
        book = self.book = CODEBOOKS[type_name]
        super().__init__(type_name, LANES, book.geometry.group)
        self.kernel_constants = book.dimensions, book.geometry.signs >= SHIFT_BY_GROUP
        self.needs_importance = type_name != "IQ3_S"

    def moves(self, packing: bool) -> NDArray[np.uint32]:
        return _moves(self.type_name, packing)

    @property
    def indices(self) -> NDArray[np.uint16]:
        return indices(self.type_name)

    @property
    def search_form(self) -> tuple[object, ...]:
        """What a kernel needs to search one group. The last are the cells and their candidates."""
        own = SEARCHES[self.type_name]
        table = candidates(self.type_name, own.centres, _CANDIDATES)
        return self.book.geometry, self.book.levels, own.cells, table

    def _encoder(self, weighted: bool) -> tuple[Kernel, Sequence[object]]:
        own = SEARCHES[self.type_name]
        settings = own.plan, *self.search_form[-2:], np.array(own.scouts, np.int64)
        kernel = catalog.codebook_encoder(*self.kernel_constants)
        return kernel, (_form(self.type_name, packing=True), settings)

    def _decoder(self) -> tuple[Kernel, Sequence[object]]:
        kernel = catalog.codebook_decoder(*self.kernel_constants)
        return kernel, (_form(self.type_name, packing=False),)
