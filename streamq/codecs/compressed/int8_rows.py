"""`int-quantized`: a signed byte for each value, and a scale for each row."""

from collections.abc import Sequence

from streamq.codecs.codec import ErrorSums, Part
from streamq.codecs.compressed.codec import CompressedCodec
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import INT8_FROM_PEAK, KINDS
from streamq.codecs.unpacking import unpack_int8
from streamq.containers.dtypes import Bytes, Shape, widen


class Int8Rows(CompressedCodec):
    name = "ct-int8-channel-a8"
    kind = "int8-channel"
    bits = activation_bits = 8
    block = row_block = 1
    description = (
        "Parts: codes, scale. Codes are signed 8-bit integers. "
        "value[i, j] = code[i, j] * scale[i, 0], along the last two axes."
    )

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        return Part("", "I8", shape), Part("scale", dtype, (*shape[:-1], 1))

    def _run_encoder(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        kernel = catalog.fp8_encoder(KINDS[dtype], INT8_FROM_PEAK)
        return ErrorSums(*kernel(data, *parts, self._columns, 1, self._columns))

    def _run_decoder(self, parts: Sequence[Bytes], dtype: str, out: Bytes, target: str) -> None:
        unpack_int8(parts[0].reshape(-1, self._columns), widen(parts[1], dtype), out, target)
