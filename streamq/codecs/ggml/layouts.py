"""Where each bit of a block lies, and the bit moves that pack or unpack a tile of blocks."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamq.codecs.kernels.ggml.geometry import (
    BLOCK_OFFSET,
    BLOCK_SCALE,
    BUNDLE,
    CENTERED,
    CHUNK,
    CODES,
    MICROSCALED,
    NONLINEAR,
    OFFSET,
    SUB_OFFSETS,
    SUB_SCALES,
    Geometry,
)
from streamq.containers.dtypes import Bytes

_Bit = tuple[int, int]  # A row, and a bit in it.


class Plane(NamedTuple):
    """`bits` bits, from bit `shift` up, of a run of `fields` fields.

    They fill the low bits of `stride` bytes from `byte` on, then the next bits of the same bytes,
    and move on to further bytes once those are full.
    """

    first: int
    fields: int
    byte: int
    bits: int
    stride: int
    shift: int = 0
    first_bit: int = 0


class BlockLayout(NamedTuple):
    family: int
    geometry: Geometry
    planes: tuple[Plane, ...]


def _half(field: int, byte: int) -> tuple[Plane, ...]:
    return Plane(field, 1, byte, 8, 1), Plane(field, 1, byte + 1, 8, 1, shift=8)


def _codes(count: int, byte: int, bits: int, stride: int, shift: int = 0) -> Plane:
    return Plane(CODES, count, byte, bits, stride, shift)


def _six_bits(field: int, byte: int, nibble: int) -> tuple[Plane, ...]:
    """Four fields are whole. Four more have a nibble apart, and the rest above the first four."""
    return (
        Plane(field, 4, byte, 6, 4),
        Plane(field + 4, 4, 12, 4, 4, first_bit=4 * nibble),
        Plane(field + 4, 4, byte, 2, 4, shift=4, first_bit=6),
    )


_SCALE = _half(BLOCK_SCALE, 0)
_GRID = (*_SCALE, *_half(BLOCK_OFFSET, 2))
_K_GRIDS = (*_GRID, *_six_bits(SUB_SCALES, 4, 0), *_six_bits(SUB_OFFSETS, 8, 1))

LAYOUTS = {
    "Q4_0": BlockLayout(CENTERED, Geometry(32, 18, 32, -8, 7, 8), (*_SCALE, _codes(32, 2, 4, 16))),
    "Q4_1": BlockLayout(OFFSET, Geometry(32, 20, 32, 0, 15, 0), (*_GRID, _codes(32, 4, 4, 16))),
    "Q5_0": BlockLayout(
        CENTERED,
        Geometry(32, 22, 32, -16, 15, 16),
        (*_SCALE, _codes(32, 6, 4, 16), _codes(32, 2, 1, 1, shift=4)),
    ),
    "Q5_1": BlockLayout(
        OFFSET,
        Geometry(32, 24, 32, 0, 31, 0),
        (*_GRID, _codes(32, 8, 4, 16), _codes(32, 4, 1, 1, shift=4)),
    ),
    "Q8_0": BlockLayout(
        CENTERED, Geometry(32, 34, 32, -128, 127, 0), (*_SCALE, _codes(32, 2, 8, 1))
    ),
    "Q2_K": BlockLayout(
        OFFSET,
        Geometry(256, 84, 16, 0, 3, 0, 0, 15),
        (
            Plane(SUB_SCALES, 16, 0, 4, 16),
            Plane(SUB_OFFSETS, 16, 0, 4, 16, first_bit=4),
            _codes(256, 16, 2, 32),
            *_half(BLOCK_SCALE, 80),
            *_half(BLOCK_OFFSET, 82),
        ),
    ),
    "Q3_K": BlockLayout(
        CENTERED,
        Geometry(256, 110, 16, -4, 3, 4, -32, 31, 32),
        (
            _codes(256, 0, 1, 32, shift=2),
            _codes(256, 32, 2, 32),
            Plane(SUB_SCALES, 16, 96, 4, 8),
            Plane(SUB_SCALES, 16, 104, 2, 4, shift=4),
            *_half(BLOCK_SCALE, 108),
        ),
    ),
    "Q4_K": BlockLayout(
        OFFSET, Geometry(256, 144, 32, 0, 15, 0, 0, 63), (*_K_GRIDS, _codes(256, 16, 4, 32))
    ),
    "Q5_K": BlockLayout(
        OFFSET,
        Geometry(256, 176, 32, 0, 31, 0, 0, 63),
        (*_K_GRIDS, _codes(256, 16, 1, 32, shift=4), _codes(256, 48, 4, 32)),
    ),
    "Q6_K": BlockLayout(
        CENTERED,
        Geometry(256, 210, 16, -32, 31, 32, -128, 127, 0),
        (
            _codes(256, 0, 4, 64),
            _codes(256, 128, 2, 32, shift=4),
            Plane(SUB_SCALES, 16, 192, 8, 1),
            *_half(BLOCK_SCALE, 208),
        ),
    ),
    "IQ4_NL": BlockLayout(
        NONLINEAR, Geometry(32, 18, 32, 0, 15, 0), (*_SCALE, _codes(32, 2, 4, 16))
    ),
    "IQ4_XS": BlockLayout(
        NONLINEAR,
        Geometry(256, 136, 32, 0, 15, 0, -32, 31, 32),
        (
            *_SCALE,
            Plane(SUB_SCALES, 8, 2, 2, 1, shift=4),
            Plane(SUB_SCALES, 8, 4, 4, 1),
            _codes(256, 8, 4, 16),
        ),
    ),
    "MXFP4": BlockLayout(
        MICROSCALED,
        Geometry(32, 17, 32, 0, 15, 0),
        (Plane(BLOCK_SCALE, 1, 0, 8, 1), _codes(32, 1, 4, 16)),
    ),
}


def bundled(layout: BlockLayout) -> BlockLayout:
    """Gives each lane several small blocks, so that the CPU overlaps their long chains of steps.

    To a kernel, a bundle is one block whose groups have scales of their own.
    """
    geometry = layout.geometry
    if geometry.block > geometry.group:
        return layout
    planes = tuple(
        plane._replace(
            first=plane.first + n * (geometry.block // 4 if plane.first == CODES else 1),
            byte=plane.byte + n * geometry.block_bytes,
        )
        for n in range(BUNDLE)
        for plane in layout.planes
    )
    longer = geometry._replace(
        block=BUNDLE * geometry.block, block_bytes=BUNDLE * geometry.block_bytes
    )
    return layout._replace(geometry=longer, planes=planes)


def word_and_bit(byte: int, bit: int, block_bytes: int) -> _Bit:
    # Chunks line up with the block's end, so the first is partly unused.
    gap = -block_bytes % CHUNK
    word, within = divmod(byte if byte < CHUNK - gap else byte + gap, 4)
    return word, 8 * within + bit


def _pieces(layout: BlockLayout) -> Iterator[tuple[_Bit, _Bit, int]]:
    """Each run of bits: its place in a field, its place in a word, and its length."""
    for plane in layout.planes:
        per_byte = 8 // plane.bits
        for i in range(plane.fields):
            byte = plane.byte + plane.stride * (i // (plane.stride * per_byte)) + i % plane.stride
            bit = plane.first_bit + plane.bits * (i // plane.stride % per_byte)
            field, place = divmod(i, 4) if plane.first < SUB_SCALES else (i, 0)
            yield (
                (plane.first + field, 8 * place + plane.shift),
                word_and_bit(byte, bit, layout.geometry.block_bytes),
                plane.bits,
            )


@functools.cache
def bit_moves(layout: BlockLayout, packing: bool) -> NDArray[np.uint32]:
    return moves_of(_pieces(layout), packing)


def moves_of(pieces: Iterable[tuple[_Bit, _Bit, int]], packing: bool) -> NDArray[np.uint32]:
    """Columns: source row, shift right, shift left, mask, mask of earlier bits, target row."""
    masks: Counter[tuple[int, int, int]] = Counter()  # Pieces that travel together are one move.
    for field, word, bits in pieces:
        (source, from_bit), (target, to_bit) = (field, word) if packing else (word, field)
        masks[target, source, to_bit - from_bit] += (2**bits - 1) << to_bit
    moves: list[tuple[int, ...]] = []
    for (target, source, shift), mask in sorted(masks.items()):
        earlier = 2**32 - 1 if moves and moves[-1][-1] == target else 0
        moves.append((source, max(-shift, 0), max(shift, 0), mask, earlier, target))
    return np.array(moves, np.uint32)


def put_codes(layout: BlockLayout, codes: Bytes, packed: Bytes) -> None:
    """`codes` has a byte for each value. The blocks keep their scales."""
    blocks = packed.reshape(-1, layout.geometry.block_bytes)
    for plane in (plane for plane in layout.planes if plane.first == CODES):
        bits = codes >> plane.shift & 2**plane.bits - 1
        runs = bits.reshape(len(blocks), -1, 8 // plane.bits, plane.stride)
        shifted = (runs[:, :, n] << n * plane.bits for n in range(8 // plane.bits))
        filled = functools.reduce(np.bitwise_or, shifted).reshape(len(blocks), -1)
        blocks[:, plane.byte : plane.byte + filled.shape[1]] = filled


def fields_of(packed: Bytes, block_bytes: int, moves: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A row for each field, with an entry for each block."""
    blocks = packed.reshape(-1, block_bytes)
    words = np.zeros((len(blocks), block_bytes + -block_bytes % CHUNK), np.uint8)
    words[:, _places(block_bytes)] = blocks
    return _moved(np.ascontiguousarray(words.view("<u4").T), moves)


def put_fields(fields: NDArray[np.uint32], moves: NDArray[np.uint32], packed: Bytes) -> None:
    blocks = packed.reshape(fields.shape[1], -1)
    words = np.ascontiguousarray(_moved(fields, moves).T).view(np.uint8)
    blocks[:] = words[:, _places(blocks.shape[1])]


def _places(block_bytes: int) -> list[int]:
    found = (word_and_bit(byte, 0, block_bytes) for byte in range(block_bytes))
    return [4 * word + bit // 8 for word, bit in found]


def _moved(rows: NDArray[np.uint32], moves: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """What the kernels do to a tile, for any number of blocks."""
    moved = np.zeros((moves[:, -1].max() + 1, rows.shape[1]), np.uint32)
    for source, right, left, mask, _, target in moves:
        moved[target] |= rows[source] >> right << left & mask
    return moved
