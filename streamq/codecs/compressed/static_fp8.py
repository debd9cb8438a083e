"""FP8 with one scale for a whole matrix, and one for its inputs."""

from collections.abc import Sequence

import numpy as np

from streamq.codecs.codec import ErrorSums, Part, refuse_lost_groups
from streamq.codecs.compressed.codec import CompressedCodec
from streamq.codecs.compressed.floats import NEGLIGIBLE, rounded_to
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import E4M3_GIVEN, KINDS
from streamq.containers.dtypes import Bytes, Shape

LARGEST_E4M3 = 448.0
_ROUNDS_TO_ZERO = 2.0**-10  # Times the scale: half the least code.
_SCALE_RANGES = {
    "BF16": (2.0**-133, 2.0**127),
    "F16": (2.0**-24, 65504.0),
    "F32": (2.0**-149, 2.0**127),
}


def fp8_scale(peak: float, dtype: str) -> float:
    """compressed-tensors' own, kept within the range of `dtype`. With no peak it is 1."""
    least, most = _SCALE_RANGES[dtype]
    return rounded_to(dtype, min(max(peak / LARGEST_E4M3, least), most)) if peak else 1.0


class StaticFp8(CompressedCodec):
    """Its scale is the global one, since no piece of a matrix could find it alone."""

    name = "ct-fp8-tensor-a8"
    kind = "fp8-tensor"
    bits = activation_bits = 8
    block = row_block = 1
    has_global_scale = has_input_scale = True
    description = "Parts: codes. Codes are E4M3fn floats. value[i] = code[i] * global_scale."

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        return (Part("", "F8_E4M3", shape),)

    def global_scale(self, peak: float, dtype: str) -> float:
        return fp8_scale(peak, dtype)

    def encode(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        """One huge value sets the scale, and can leave no code small enough for the rest."""
        sums = super().encode(data, dtype, parts)
        if data.size and self._bound_scale * _ROUNDS_TO_ZERO > NEGLIGIBLE:
            is_zeroed = (parts[0].reshape(-1, self._columns) & 0x7F).max(axis=1) == 0
            refuse_lost_groups(data, dtype, self._columns, is_zeroed, NEGLIGIBLE)
        return sums

    def _run_encoder(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        kernel = catalog.fp8_encoder(KINDS[dtype], E4M3_GIVEN)
        scale = np.array([self._bound_scale]).view(np.uint8)
        return ErrorSums(*kernel(data, parts[0], scale, self._columns, 1, self._columns))

    def _run_decoder(self, parts: Sequence[Bytes], dtype: str, out: Bytes, target: str) -> None:
        kernel = catalog.fp8_decoder(KINDS[target])
        scale, rows = np.array([self._bound_scale]).view(np.uint8), parts[0].size // self._columns
        kernel(parts[0], scale, out, self._columns, max(1, rows), self._columns, 0)
