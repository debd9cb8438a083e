"""Integers that none of our codecs holds as they lie: value = (code - zero) * scale.

Codes and zero points are little-endian bit streams, in 32-bit words.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from streamq.checkpoints.packings.packing import PackedTensor, Packing, row_span
from streamq.codecs.unpacking import unpack_int8
from streamq.containers.dtypes import ITEM_SIZES, Bytes, Floats, narrow, widen
from streamq.containers.folder import Span
from streamq.errors import InputError

_WORD = 32
_RUN = 2**17  # Values decoded at once, so that the temporary arrays stay small.


class RowIntegers(Packing, frozen=True):
    """compressed-tensors' codes run along rows, and its zero points, if any, down columns."""

    bits: int

    def _zero_words(self, tensor: PackedTensor, rows: range) -> range:
        """Every 32 rows start a new word, whatever the width."""
        stop = min(-(-rows.stop // _WORD) * self.bits, tensor.parts[2].shape[0])
        return range(rows.start // _WORD * self.bits, stop)

    def spans(self, tensor: PackedTensor, rows: range) -> tuple[Span, ...]:
        codes, scales, *zeros = tensor.parts
        return (
            *(row_span(part, math.prod(tensor.shape[:-1]), rows) for part in (codes, scales)),
            *(row_span(part, part.shape[0], self._zero_words(tensor, rows)) for part in zeros),
        )

    def unpack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Bytes:
        words = data[0].view("<u4").reshape(len(rows), -1)
        scales = widen(data[1], tensor.parts[1].dtype).reshape(len(rows), -1, 1)
        groups = scales.shape[1]
        zeros = np.broadcast_to(np.uint8(2 ** (self.bits - 1)), scales.shape)
        if len(data) > 2:
            by_group = _codes(data[2].view("<u4").reshape(-1, groups).T, self.bits)
            zeros = by_group.T[rows.start % _WORD :, :, None][: len(rows)]
        out = _output(tensor, rows)
        for run in _runs(tensor, rows):
            codes = _codes(words[run], self.bits)
            values = codes.reshape(len(codes), groups, -1).astype(np.float32)
            out[run] = _scaled(values, zeros[run], scales[run], tensor.dtype)
        return out.ravel()


class SignedBytes(Packing, frozen=True):
    """compressed-tensors' `int-quantized`, with a scale for each row or for each of its groups."""

    def unpack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Bytes:
        scales, out = widen(data[1], tensor.parts[1].dtype), _output(tensor, rows).ravel()
        unpack_int8(data[0].reshape(scales.size, -1), scales, out, tensor.dtype)
        return out


class ColumnIntegers(Packing, frozen=True):
    """GPTQ's layout, [in, out] throughout. A fourth part may give each input's group.

    Any row has a word in every line of the codes, so the parts are read whole.
    """

    bits: int
    group_size: int
    zero_offset: int  # What is added to a stored zero point.

    def spans(self, tensor: PackedTensor, rows: range) -> tuple[Span, ...]:
        return tuple(Span(part.file, part.offset, part.size) for part in tensor.parts)

    def unpack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Bytes:
        height, own = tensor.shape[0], slice(rows.start, rows.stop)
        words = data[0].view("<u4").reshape(-1, height).T[own]
        scales = widen(data[1], tensor.parts[1].dtype).reshape(-1, height).T[own]
        stored_zeros = _codes(data[2].view("<u4").reshape(scales.shape[1], -1), self.bits)
        zeros = stored_zeros.T[own] + np.float32(self.zero_offset)
        groups, out = self._groups(tensor, data), _output(tensor, rows)
        for run in _runs(tensor, rows):
            values = _codes(words[run], self.bits).astype(np.float32)
            own_zeros, own_scales = (each[run].take(groups, axis=1) for each in (zeros, scales))
            out[run] = _scaled(values, own_zeros, own_scales, tensor.dtype)
        return out.ravel()

    def _groups(self, tensor: PackedTensor, data: Sequence[Bytes]) -> NDArray[np.integer]:
        if len(data) < 4:
            return np.arange(tensor.shape[1]) // self.group_size
        groups, stored = data[3].view("<u4"), tensor.parts[3]
        if groups.max() >= tensor.parts[1].shape[0]:
            raise InputError(
                f"{stored.file}: {stored.name} names a group that has no scale. "
                "Replace the file with a good copy."
            )
        return groups


def _codes(words: NDArray[np.uint32], bits: int) -> Bytes:
    """All the whole codes in each row of words."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        codes = np.empty((*stream.shape, 8 // bits), np.uint8)
        for place in range(8 // bits):
            codes[..., place] = stream >> (place * bits) & (2**bits - 1)
        return codes.reshape(len(stream), -1)
    count = stream.shape[1] * 8 // bits
    single = np.unpackbits(stream, axis=1, count=count * bits, bitorder="little")
    return np.packbits(single.reshape(len(stream), count, bits), axis=2, bitorder="little")[..., 0]


def _output(tensor: PackedTensor, rows: range) -> Bytes:
    return np.empty((len(rows), tensor.shape[-1] * ITEM_SIZES[tensor.dtype]), np.uint8)


def _runs(tensor: PackedTensor, rows: range) -> Iterator[slice]:
    step = max(1, _RUN // tensor.shape[-1])
    return (slice(start, start + step) for start in range(0, len(rows), step))


def _scaled(codes: Floats, zeros: Bytes | Floats, scales: Floats, dtype: str) -> Bytes:
    with np.errstate(over="ignore", invalid="ignore"):  # The caller finds what is not finite.
        codes -= zeros
        codes *= scales
    return narrow(codes.ravel(), dtype).reshape(len(codes), -1)
