"""Packs codes and scales that were chosen elsewhere, for the codecs whose rounding can be tuned."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamq.codecs.affine import Affine
from streamq.codecs.codec import Codec
from streamq.codecs.compressed.floats import Mx
from streamq.codecs.compressed.integers import Integers
from streamq.codecs.microscaled import E8M0
from streamq.codecs.packed import Packed
from streamq.containers.dtypes import Bytes, Floats, narrow, widen


class Scales(NamedTuple):
    """Flat, with one value for each group."""

    scales: Floats
    shifts: Floats | None = None  # Affine biases, or integer zero points.


def is_mx(codec: Codec) -> bool:
    return isinstance(codec, Mx) or codec.name in ("mxfp4", "mxfp8")


def is_tunable(codec: Codec) -> bool:
    return isinstance(codec, Affine | Integers) or is_mx(codec)


def read_scales(codec: Packed, parts: Sequence[Bytes], dtype: str) -> Scales:
    if is_mx(codec):
        return Scales(E8M0[parts[1]])
    scales = widen(parts[1], dtype).copy()
    if not isinstance(codec, Integers):
        return Scales(scales, widen(parts[2], dtype).copy())
    if codec.symmetric:
        return Scales(scales, np.full_like(scales, 2 ** (codec.bits - 1)))
    return Scales(scales, codec.unpack_zero_points(parts[2])[: scales.size].astype(np.float32))


def pack(codec: Packed, codes: Bytes, chosen: Scales, dtype: str, parts: Sequence[Bytes]) -> None:
    """`codes` has a byte for each value. The scales must be ones that the codec can store."""
    parts[0][:] = bit_stream(codes, codec.bits)
    if is_mx(codec):
        parts[1][:] = np.searchsorted(E8M0[:-1], chosen.scales)
        return
    assert chosen.shifts is not None
    parts[1][:] = narrow(chosen.scales, dtype)
    if not isinstance(codec, Integers):
        parts[2][:] = narrow(chosen.shifts, dtype)
    elif not codec.symmetric:
        zeros = np.zeros(parts[2].size * 8 // codec.bits, np.uint8)  # Rows are padded to a word.
        zeros[: chosen.shifts.size] = chosen.shifts
        codec.pack_zero_points(zeros, parts[2])


def bit_stream(codes: Bytes, bits: int) -> Bytes:
    """Eight codes fill `bits` bytes."""
    if bits == 8:
        return codes
    if bits == 4:
        pairs = codes.view("<u2")
        return np.asarray(pairs | pairs >> 4).astype(np.uint8)
    eights = codes.reshape(-1, 8)
    words = np.zeros(len(eights), "<u8")
    for place in range(8):
        words |= np.left_shift(eights[:, place], place * bits, dtype=np.uint64)
    return words.view(np.uint8).reshape(-1, 8)[:, :bits].ravel()
