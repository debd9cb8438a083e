"""A quantized tensor of a GGUF file. It decodes to F32, since BF16 cannot hold Q8_0's values."""

from collections.abc import Sequence

import numpy as np

from streamq.checkpoints.packings.packing import PackedTensor, Packing
from streamq.codecs import CODECS
from streamq.codecs.codec import Codec
from streamq.containers.dtypes import Bytes


class GgmlBlocks(Packing, frozen=True):
    codec: str

    def lossless_codec(self, tensor: PackedTensor) -> Codec:
        return CODECS[self.codec]

    def repack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Sequence[Bytes]:
        return data

    def unpack(self, tensor: PackedTensor, rows: range, data: Sequence[Bytes]) -> Bytes:
        return CODECS[self.codec].decode(data, tensor.dtype).view(np.uint8)
