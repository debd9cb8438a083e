"""NVFP4 as compressed-tensors stores it: a global scale divides the scales of the groups."""

import math
from collections.abc import Sequence

import numpy as np

from streamq.checkpoints.packings.packing import PackedTensor, Packing, row_span
from streamq.codecs import CODECS
from streamq.codecs.unpacking import unpack_with
from streamq.containers.dtypes import Bytes, widen
from streamq.containers.folder import Span
from streamq.errors import InputError

GROUP_SIZE = 16


class Nvfp4(Packing, frozen=True):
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
