"""Chooses the codes of an encoded matrix anew, some columns at a time, for error feedback."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamq.codecs.affine import Affine
from streamq.codecs.chosen_codes import bit_stream
from streamq.codecs.codec import Codec
from streamq.codecs.compressed.int8_rows import Int8Rows
from streamq.codecs.compressed.integers import Integers
from streamq.codecs.ggml.blocks import BlockCodec
from streamq.codecs.ggml.codebook_codec import CodebookCodec
from streamq.codecs.ggml.layouts import LAYOUTS, fields_of, put_codes, put_fields
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import E4M3_LEVELS
from streamq.codecs.kernels.ggml.geometry import (
    BOOK_BLOCK,
    CENTERED,
    INDICES,
    LANES,
    MICROSCALED,
    MULTIPLES,
    NONLINEAR,
    SIGNS,
    UNIT,
    Geometry,
)
from streamq.codecs.packed import Packed
from streamq.containers.dtypes import Bytes, Floats

Columns = NDArray[np.int64]
_COLUMNS_IN_CACHE = 64  # While they are transposed.


def takes_feedback(codec: Codec) -> bool:
    return isinstance(codec, Packed | BlockCodec | CodebookCodec)


def joint_columns(codec: Codec) -> int:
    """How many neighbours are rounded together, and so pass no error to each other."""
    return codec.book.geometry.group if isinstance(codec, CodebookCodec) else 1


class Rounder(ABC):
    """It keeps the scales in `parts`. Its arrays have a line for each column, `lanes` long."""

    def __init__(self, parts: Sequence[Bytes], rows: int, columns: int) -> None:
        self._parts, self._rows, self._columns = parts, rows, columns
        self.lanes = -(-rows // LANES) * LANES

    @abstractmethod
    def round(self, columns: Columns, values: Floats, shares: Floats, errors: Floats) -> None:
        """Column n is rounded from `errors[n]`, plus `shares[n, k]` of each earlier one's error.

        Its own error, against `values[n]`, is then left in `errors[n]`.
        """

    @abstractmethod
    def pack(self) -> None:
        """Into the parts, once every column is rounded."""

    def _lines(self, by_row: NDArray[np.generic]) -> NDArray[np.generic]:
        lines = np.zeros((by_row.size // self._rows, self.lanes), by_row.dtype)
        lines[:, : self._rows] = by_row.reshape(self._rows, -1).T
        return lines


def rounder_for(
    codec: Codec, parts: Sequence[Bytes], dtype: str, rows: int, importance: Floats
) -> Rounder:
    if isinstance(codec, CodebookCodec):
        return _CodebookRounder(codec, parts, rows, importance)
    return _ScalarRounder(codec, parts, dtype, rows, importance.size)


class _Level(NamedTuple):
    code: int
    value: float


def _levels(codec: Codec, columns: int) -> tuple[int, Geometry, tuple[_Level, _Level]]:
    """The family of levels, their range, and two of them."""
    if isinstance(codec, BlockCodec):
        family, geometry, _ = LAYOUTS[codec.type_name]
    else:
        assert isinstance(codec, Packed)
        low = -128 if isinstance(codec, Int8Rows) else 0
        group = columns if codec.block == 1 else codec.block
        geometry = Geometry(group, 0, group, low, low + 2**codec.bits - 1, 0)
        floats = MICROSCALED if codec.bits == 4 else E4M3_LEVELS
        family = CENTERED if isinstance(codec, Affine | Integers | Int8Rows) else floats
    low, high = geometry.low, geometry.high
    pairs = {
        NONLINEAR: (_Level(0, -127), _Level(15, 113)),
        MICROSCALED: (_Level(0, 0), _Level(2, 2)),
        E4M3_LEVELS: (_Level(0, 0), _Level(0x38, 1)),
    }
    ends = [_Level((level + geometry.bias) & (high - low), level) for level in (low, high)]
    return family, geometry, pairs.get(family, (ends[0], ends[1]))


class _ScalarRounder(Rounder):
    def __init__(
        self, codec: Codec, parts: Sequence[Bytes], dtype: str, rows: int, columns: int
    ) -> None:
        super().__init__(parts, rows, columns)
        self._codec = codec
        family, self._geometry, (low, high) = _levels(codec, columns)
        self._kernel = catalog.column_rounder(CENTERED if family < NONLINEAR else family)

        # However a codec stores its scales, what two codes decode to gives each group's grid.
        def decoded(level: _Level) -> NDArray[np.float64]:
            self._fill(level.code)
            return codec.decode(parts, dtype)[:: self._geometry.group].astype(np.float64)

        with np.errstate(over="ignore", invalid="ignore"):  # Errors then are not finite either.
            lowest = decoded(low)
            scales = (decoded(high) - lowest) / (high.value - low.value)
            grid = scales, lowest - low.value * scales
            self._grid = [_flat(self._lines(each.astype(np.float32))) for each in grid]
        self._codes = np.empty((columns, self.lanes), np.uint8)

    def round(self, columns: Columns, values: Floats, shares: Floats, errors: Floats) -> None:
        run = columns, _flat(values), shares, _flat(errors)
        self._kernel(*run, *self._grid, _flat(self._codes), self._geometry)

    def pack(self) -> None:
        codes = np.empty((self._rows, self._columns), np.uint8)
        for start in range(0, self._columns, _COLUMNS_IN_CACHE):
            some = slice(start, start + _COLUMNS_IN_CACHE)
            codes[:, some] = self._codes[some, : self._rows].T
        codes &= self._geometry.high - self._geometry.low
        self._put(codes.ravel())

    def _fill(self, code: int) -> None:
        codec, count = self._codec, self._rows * self._columns
        if isinstance(codec, Packed) and codec.bits < 8:
            self._parts[0][:] = np.tile(
                bit_stream(np.full(8, code, np.uint8), codec.bits), count // 8
            )
        else:
            self._put(np.full(count, code, np.uint8))

    def _put(self, codes: Bytes) -> None:
        if isinstance(self._codec, Packed):
            self._parts[0][:] = bit_stream(codes, self._codec.bits)
        elif isinstance(self._codec, BlockCodec):
            put_codes(LAYOUTS[self._codec.type_name], codes, self._parts[0])


class _CodebookRounder(Rounder):
    """The search's units stay. Points, signs and sub-scales are chosen again."""

    def __init__(
        self, codec: CodebookCodec, parts: Sequence[Bytes], rows: int, importance: Floats
    ) -> None:
        super().__init__(parts, rows, importance.size)
        self._codec, book = codec, codec.book
        self._kernel = catalog.group_rounder(*codec.kernel_constants)
        groups = importance.reshape(-1, book.geometry.group)
        self._importance = (groups / groups.max(axis=1, keepdims=True)).ravel()
        self._fields = fields_of(parts[0], codec.block_bytes, codec.moves(packing=False))
        multiples = self._fields[MULTIPLES : MULTIPLES + BOOK_BLOCK // book.geometry.group]
        self._units = self._lines(self._fields[UNIT].astype("<u2").view("<f2").astype(np.float32))
        self._multiples = self._lines(multiples.T)
        self._points, self._signs = (
            np.empty((self._columns // each, self.lanes), np.uint32)
            for each in (book.dimensions, 8)
        )

    def round(self, columns: Columns, values: Floats, shares: Floats, errors: Floats) -> None:
        chosen = tuple(map(_flat, (self._units, self._multiples, self._points, self._signs)))
        form = self._codec.search_form
        self._kernel(columns, _flat(values), shares, _flat(errors), self._importance, chosen, form)

    def pack(self) -> None:
        codec, blocks = self._codec, self._fields.shape[1]
        found = (
            (INDICES, codec.indices[self._points]),
            (SIGNS, self._signs),
            (MULTIPLES, self._multiples),
        )
        for first, lines in found:
            by_block = lines.T[: self._rows].reshape(blocks, -1)
            self._fields[first : first + by_block.shape[1]] = by_block.T
        put_fields(self._fields, codec.moves(packing=True), self._parts[0])


def _flat(array: NDArray[np.generic]) -> Bytes:
    assert array.flags.c_contiguous  # Or a kernel would write to a copy.
    return array.reshape(-1).view(np.uint8)
