"""Packings with a scale for each group of a row, whose codes lie as one of our codecs has them."""

import math
from collections.abc import Sequence

import numpy as np

from streamq.checkpoints.packings.packing import PackedTensor, Packing, row_span
from streamq.codecs import CODECS
from streamq.codecs.affine import Affine, Centered
from streamq.codecs.codec import Codec
from streamq.codecs.unpacking import unpack_with
from streamq.containers.dtypes import Bytes, narrow, widen
from streamq.containers.folder import Span
from streamq.errors import InputError

NVFP4_GROUP = 16
_GROUPS_AT_ONCE = 2**13  # So that the temporary arrays stay small.


class Grouped(Packing, frozen=True):
    codec: str

    def lossless_codec(self, tensor: PackedTensor) -> Codec:
        return CODECS[self.codec]

    def repacked_dtype(self, tensor: PackedTensor) -> str:
        return tensor.parts[1].dtype if isinstance(CODECS[self.codec], Affine) else tensor.dtype

    def repack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Sequence[Bytes]:
        return data

    def unpack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Bytes:
        parts = self.repack(tensor, rows, data)
        return unpack_with(CODECS[self.codec], parts, self.repacked_dtype(tensor), tensor.dtype)


class SymmetricIntegers(Grouped, frozen=True):
    """(code - zero) * scale is affine, and its bias is exact because zero is a power of two."""

    zero: int

    def lossless_codec(self, tensor: PackedTensor) -> Codec:
        return Centered(self.zero.bit_length(), CODECS[self.codec].block)

    def repack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Sequence[Bytes]:
        codes, scales = data
        dtype = tensor.parts[1].dtype
        with np.errstate(over="ignore", invalid="ignore"):  # The caller finds what is not finite.
            return codes, scales, narrow(widen(scales, dtype) * np.float32(-self.zero), dtype)


class GgmlBlocks(Grouped, frozen=True):
    """It decodes to F32, since BF16 cannot hold Q8_0's values."""

    def unpack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Bytes:
        return CODECS[self.codec].decode(data, tensor.dtype).view(np.uint8)


class Nvfp4(Packing, frozen=True):
    """As compressed-tensors stores it: a global scale divides the scales of the groups."""

    def spans(self, tensor: PackedTensor, rows: range) -> tuple[Span, ...]:
        *by_row, whole = tensor.parts
        spans = (row_span(part, math.prod(tensor.shape[:-1]), rows) for part in by_row)
        return *spans, Span(whole.file, whole.offset, whole.size)

    def unpack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Bytes:
        stored = tensor.parts[2]
        scale = float(widen(data[2], stored.dtype)[0])
        if not 0 < scale < np.inf:
            raise InputError(
                f"{stored.file}: {stored.name} is {scale:g}, but must be a positive number. "
                "Replace the file with a good copy."
            )
        codec = CODECS["ct-nvfp4"].for_matrix(tensor.shape[-1], scale)
        return unpack_with(codec, data[:2], tensor.dtype, tensor.dtype)


class ModelOptNvfp4(Nvfp4, frozen=True):
    """Its global scale multiplies, and is zero for a tensor of zeros."""

    def unpack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Bytes:
        scale, groups = widen(data[2], tensor.parts[2].dtype)[0], data[1].size
        runs = []
        for start in range(0, groups, _GROUPS_AT_ONCE):
            stop = start + _GROUPS_AT_ONCE
            codes = data[0][start * NVFP4_GROUP // 2 : stop * NVFP4_GROUP // 2]
            values = CODECS["nvfp4"].decode([codes, data[1][start:stop]], tensor.dtype)
            with np.errstate(over="ignore", invalid="ignore"):  # The caller finds such values.
                runs.append(narrow(values * scale, tensor.dtype))
        return np.concatenate(runs)
