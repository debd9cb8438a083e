"""Cuts a tensor into pieces. Shape and codec alone fix the cuts, so no other setting moves a byte.

A piece is a contiguous run of elements, and also a cell of a regular grid, and so a zarr chunk:
its shape is ones, then one cut axis, then whole axes.
"""

import math

from streamq.codecs.codec import Codec
from streamq.containers.dtypes import Shape, unravel
from streamq.models.weights import TargetTensor

PIECE_ELEMENTS = 4 * 2**20


def choose_piece_shape(shape: Shape, block: int) -> Shape:
    if 0 in shape:
        return tuple(block if axis == len(shape) - 1 else 1 for axis in range(len(shape)))
    for axis, length in enumerate(shape):
        inner = math.prod(shape[axis + 1 :])
        if inner <= PIECE_ELEMENTS:
            unit = block if axis == len(shape) - 1 else 1
            units = length // unit
            # Even cuts leave the least padding in a last zarr chunk.
            cuts = _ceiling(units, max(1, PIECE_ELEMENTS // (inner * unit)))
            return (*[1] * axis, _ceiling(units, cuts) * unit, *shape[axis + 1 :])
    return ()


def _whole_rows(shape: Shape, unit: int) -> Shape:
    """Rows of one matrix, since a block of rows must not reach into the next."""
    *matrices, rows, columns = shape
    units = _ceiling(rows, unit)
    cuts = _ceiling(units, max(1, PIECE_ELEMENTS // (columns * unit)))
    return (*[1] * len(matrices), min(rows, _ceiling(units, cuts) * unit), columns)


def piece_shape_of(tensor: TargetTensor, codec: Codec) -> Shape:
    """A piece never spans two weights: they may lie anywhere in the source."""
    shape, by_head = tensor.weights[0].shape, tensor.weights[0].by_head
    if codec.row_block:
        piece = _whole_rows(shape, codec.row_block)
    else:
        piece = choose_piece_shape(shape, codec.block)
    if by_head:  # Part of a head would have to read all of it.
        piece = (choose_piece_shape(by_head, 1)[0] * (shape[0] // by_head[0]), *shape[1:])
    if tensor.halves > 1 or tensor.weights[0].whole is not None:  # A line between any two.
        step = shape[0] // by_head[0] if by_head else 1
        piece = (next(n for n in range(piece[0], 0, -step) if shape[0] % n == 0), *piece[1:])
    return (1,) * tensor.stacked + piece


class PieceGrid:
    def __init__(self, shape: Shape, piece_shape: Shape) -> None:
        self.counts = tuple(map(_ceiling, shape, piece_shape))
        self.count = math.prod(self.counts)
        self.full_size = math.prod(piece_shape)
        cut = max((axis for axis, count in enumerate(self.counts) if count > 1), default=0)
        self._run_size = math.prod(shape[cut:])
        self._pieces_in_run = self.counts[cut] if shape else 1

    def elements(self, piece: int) -> range:
        run, place = divmod(piece, self._pieces_in_run)
        start = place * self.full_size
        stop = min(start + self.full_size, self._run_size)
        return range(run * self._run_size + start, run * self._run_size + stop)

    def position(self, piece: int) -> Shape:
        return unravel(piece, self.counts)


def _ceiling(count: int, size: int) -> int:
    return -(-count // size)
