"""Where each bit of a block lies. Both the encoder and the decoder read this."""

from typing import NamedTuple

from streamq.codecs.kernels.ggml.geometry import (
    BLOCK_OFFSET,
    BLOCK_SCALE,
    CENTERED,
    CODES,
    MICROSCALED,
    NONLINEAR,
    OFFSET,
    SUB_OFFSETS,
    SUB_SCALES,
    Geometry,
)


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


class Layout(NamedTuple):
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
    "Q4_0": Layout(CENTERED, Geometry(32, 18, 32, -8, 7, 8), (*_SCALE, _codes(32, 2, 4, 16))),
    "Q4_1": Layout(OFFSET, Geometry(32, 20, 32, 0, 15, 0), (*_GRID, _codes(32, 4, 4, 16))),
    "Q5_0": Layout(
        CENTERED,
        Geometry(32, 22, 32, -16, 15, 16),
        (*_SCALE, _codes(32, 6, 4, 16), _codes(32, 2, 1, 1, shift=4)),
    ),
    "Q5_1": Layout(
        OFFSET,
        Geometry(32, 24, 32, 0, 31, 0),
        (*_GRID, _codes(32, 8, 4, 16), _codes(32, 4, 1, 1, shift=4)),
    ),
    "Q8_0": Layout(CENTERED, Geometry(32, 34, 32, -128, 127, 0), (*_SCALE, _codes(32, 2, 8, 1))),
    "Q2_K": Layout(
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
    "Q3_K": Layout(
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
    "Q4_K": Layout(
        OFFSET, Geometry(256, 144, 32, 0, 15, 0, 0, 63), (*_K_GRIDS, _codes(256, 16, 4, 32))
    ),
    "Q5_K": Layout(
        OFFSET,
        Geometry(256, 176, 32, 0, 31, 0, 0, 63),
        (*_K_GRIDS, _codes(256, 16, 1, 32, shift=4), _codes(256, 48, 4, 32)),
    ),
    "Q6_K": Layout(
        CENTERED,
        Geometry(256, 210, 16, -32, 31, 32, -128, 127, 0),
        (
            _codes(256, 0, 4, 64),
            _codes(256, 128, 2, 32, shift=4),
            Plane(SUB_SCALES, 16, 192, 8, 1),
            *_half(BLOCK_SCALE, 208),
        ),
    ),
    "IQ4_NL": Layout(NONLINEAR, Geometry(32, 18, 32, 0, 15, 0), (*_SCALE, _codes(32, 2, 4, 16))),
    "IQ4_XS": Layout(
        NONLINEAR,
        Geometry(256, 136, 32, 0, 15, 0, -32, 31, 32),
        (
            *_SCALE,
            Plane(SUB_SCALES, 8, 2, 2, 1, shift=4),
            Plane(SUB_SCALES, 8, 4, 4, 1),
            _codes(256, 8, 4, 16),
        ),
    ),
    "MXFP4": Layout(
        MICROSCALED,
        Geometry(32, 17, 32, 0, 15, 0),
        (Plane(BLOCK_SCALE, 1, 0, 8, 1), _codes(32, 1, 4, 16)),
    ),
}
