"""MXFP4 and MXFP8 with the exponents of compressed-tensors or of AutoRound, and so their bytes.

From F16 they are compressed-tensors' bytes for the same values in F32: it computes in F16, where
small scales underflow.
"""

from collections.abc import Sequence

from streamq.codecs.codec import Codec, ErrorSums, Part
from streamq.codecs.compressed.codec import CompressedCodec
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import KINDS, POWER_BELOW, POWER_NEAR
from streamq.codecs.microscaled import Microscaled
from streamq.containers.dtypes import Bytes, Floats, Shape


class Mx(CompressedCodec):
    kind = "mx"
    block = 32
    takes_importance = True

    def __init__(self, rounding: str, bits: int, activation_bits: int | None) -> None:
        self.rounding, self.bits, self.activation_bits = rounding, bits, activation_bits
        self._plain = Microscaled(f"mxfp{bits}")  # The same bytes mean the same values.
        self.search_is_default = bits == 4
        self.name = self._name(self._plain.name)
        self.description = self._plain.description

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        *rows, columns = shape
        scale = Part("scale", "U8", (*rows, columns // self.block))
        if self.bits == 8:
            return Part("", "F8_E4M3", shape), scale
        return Part("packed", "U8", (*rows, columns // 2)), scale

    def keeps_codes_of(self, source: Codec) -> bool:
        return source in (self, self._plain)

    def _run_encoder(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        rule = POWER_NEAR if self.rounding == "ct" else POWER_BELOW
        kernel = catalog.float_encoder(KINDS[dtype], self.bits, self.block, rule)
        return ErrorSums(*kernel(data, *parts, 1.0))

    def _run_search(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats
    ) -> float:
        return self._plain._run_search(data, dtype, parts, importance)

    def _run_decoder(self, parts: Sequence[Bytes], dtype: str, out: Bytes, target: str) -> None:
        self._plain._run_decoder(parts, dtype, out, target)
