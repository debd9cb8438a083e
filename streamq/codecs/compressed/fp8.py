"""`float-quantized`: E4M3fn codes, with a scale for each row or for each square block."""

from collections.abc import Sequence

from streamq.codecs.codec import ErrorSums, Part
from streamq.codecs.compressed.codec import CompressedCodec
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import KINDS
from streamq.containers.dtypes import Bytes, Shape, widen

_SIDE = 128


class Fp8(CompressedCodec):
    bits = 8

    def __init__(self, kind: str, activation_bits: int | None) -> None:
        self.kind, self.activation_bits = kind, activation_bits
        self._by_row = kind == "fp8-channel"
        self.block = self.row_block = 1 if self._by_row else _SIDE
        self.name = self._name(kind)
        place = "i, 0" if self._by_row else f"i // {_SIDE}, j // {_SIDE}"
        self.description = (
            "Parts: codes, scale. Codes are E4M3fn floats. "
            f"value[i, j] = code[i, j] * scale[{place}], along the last two axes."
        )

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        *matrices, rows, columns = shape
        blocks = -(-rows // self.row_block), 1 if self._by_row else columns // _SIDE
        return Part("", "F8_E4M3", shape), Part("scale", dtype, (*matrices, *blocks))

    @property
    def _geometry(self) -> tuple[int, int, int]:
        """The length of a row, and the height and width of a block."""
        return self._columns, self.row_block, self._columns if self._by_row else _SIDE

    def _run_encoder(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        kernel = catalog.fp8_encoder(KINDS[dtype])
        return ErrorSums(*kernel(data, *parts, *self._geometry))

    def _run_decoder(self, parts: Sequence[Bytes], dtype: str, out: Bytes, target: str) -> None:
        kernel = catalog.fp8_decoder(KINDS[target])
        kernel(parts[0], widen(parts[1], dtype).view("u1"), out, *self._geometry, 0)
