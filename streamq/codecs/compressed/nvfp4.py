"""NVFP4: E2M1 codes, an E4M3fn scale for each group, and a global scale that divides those."""

from collections.abc import Sequence

import numpy as np

from streamq.codecs.codec import ErrorSums, Part, refuse_lost_groups
from streamq.codecs.compressed.codec import CompressedCodec
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import E4M3_OVER_GLOBAL, KINDS
from streamq.codecs.minifloats import E4M3
from streamq.codecs.search import search_floats
from streamq.containers.dtypes import Bytes, Floats, Shape, narrow, widen

_LARGEST = 448.0 * 6.0  # A scale times a code.
_LARGEST_GLOBAL_SCALE = 2.0**126
_ROUNDS_TO_ZERO = 2.0**-11  # Over the global scale: half the least code times the least scale.
_NEGLIGIBLE = 2.0**-12  # Real models have dead rows of smaller values, which are no loss.
_MAGNITUDES = 0x7777_7777_7777_7777  # Of a group's codes.


class Nvfp4Codec(CompressedCodec):
    name = "ct-nvfp4"
    kind = "nvfp4"
    bits = 4
    block = 16
    has_global_scale = True
    takes_importance = True
    search_is_default = True
    description = (
        "Parts: packed, scale. Codes are 4-bit E2M1 floats, low nibble first. Scales are E4M3fn "
        "floats. value[i] = code[i] * (scale[i // 16] / global_scale), along the last axis."
    )

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        *rows, columns = shape
        return (
            Part("packed", "U8", (*rows, columns // 2)),
            Part("scale", "F8_E4M3", (*rows, columns // self.block)),
        )

    def global_scale(self, peak: float, dtype: str) -> float:
        """compressed-tensors' own, rounded twice, wherever `dtype` has the range for it."""
        if not peak:
            return 1.0
        exact = min(_LARGEST / peak, _LARGEST_GLOBAL_SCALE)
        rounded = _rounded(_rounded(1 / peak, dtype) * _LARGEST, dtype)
        return rounded if abs(rounded - exact) < 0.01 * exact else _rounded(exact, "F32")

    @property
    def _divisor(self) -> np.float32:
        if not self._global_scale:
            raise ValueError(f"{self.name} needs a global scale from for_matrix")
        return np.float32(self._global_scale)

    def encode(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        """One huge value sets the global scale, and can leave none small enough for the rest."""
        sums = super().encode(data, dtype, parts)
        if self._divisor * _NEGLIGIBLE < _ROUNDS_TO_ZERO:
            is_zeroed = parts[0].view(np.uint64) & _MAGNITUDES == 0
            refuse_lost_groups(data, dtype, self.block, is_zeroed, _NEGLIGIBLE)
        return sums

    def _run_encoder(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        rule = E4M3_OVER_GLOBAL
        kernel = catalog.float_encoder(KINDS[dtype], self.bits, self.block, rule)
        return ErrorSums(*kernel(data, *parts, self._divisor))

    def _run_search(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats
    ) -> float:
        global_scale = float(self._divisor)
        return search_floats((data, *parts), dtype, importance, self.bits, self.block, global_scale)

    def _run_decoder(self, parts: Sequence[Bytes], dtype: str, out: Bytes, target: str) -> None:
        with np.errstate(over="ignore"):
            steps = E4M3 / self._divisor
        kernel = catalog.float_decoder(self.bits, self.block, KINDS[target], True)
        kernel(*parts, steps.view(np.uint8), out)


def _rounded(value: float, dtype: str) -> float:
    with np.errstate(over="ignore"):
        return float(widen(narrow(np.array([value], np.float32), dtype), dtype)[0])
