"""Codes that are small floats: FP8, MXFP4, MXFP8 and NVFP4."""

from collections.abc import Sequence

import numpy as np

from streamq.codecs.codec import Codec, ErrorSums, Part, refuse_lost_groups
from streamq.codecs.compressed.codec import CompressedCodec
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import E4M3_OVER_GLOBAL, KINDS, POWER_BELOW, POWER_NEAR
from streamq.codecs.microscaled import E4M3, Microscaled
from streamq.codecs.search import search_floats
from streamq.containers.dtypes import Bytes, Floats, Shape, narrow, widen

_SIDE = 128
_LARGEST = 448.0 * 6.0  # A scale times a code.
_LARGEST_GLOBAL_SCALE = 2.0**126
_ROUNDS_TO_ZERO = 2.0**-11  # Over the global scale: half the least code times the least scale.
NEGLIGIBLE = 2.0**-12  # Real models have dead rows of smaller values, which are no loss.
_MAGNITUDES = 0x7777_7777_7777_7777  # Of a group's codes.


class Fp8(CompressedCodec):
    """E4M3fn codes, with a scale for each row or for each square block."""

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


class Mx(CompressedCodec):
    """With the exponents of compressed-tensors or of AutoRound, and so their bytes.

    From F16 they are compressed-tensors' bytes for the same values in F32: it computes in F16,
    where small scales underflow.
    """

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
    ) -> ErrorSums:
        return self._plain._run_search(data, dtype, parts, importance)

    def _run_decoder(self, parts: Sequence[Bytes], dtype: str, out: Bytes, target: str) -> None:
        self._plain._run_decoder(parts, dtype, out, target)


class Nvfp4Codec(CompressedCodec):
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

    def __init__(self, activation_bits: int | None) -> None:
        self.activation_bits, self.has_input_scale = activation_bits, bool(activation_bits)
        self.name = self._name(self.kind)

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
        rounded = rounded_to(dtype, rounded_to(dtype, 1 / peak) * _LARGEST)
        return rounded if abs(rounded - exact) < 0.01 * exact else rounded_to("F32", exact)

    def encode(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        """One huge value sets the global scale, and can leave none small enough for the rest."""
        sums = super().encode(data, dtype, parts)
        if self._bound_scale * NEGLIGIBLE < _ROUNDS_TO_ZERO:
            is_zeroed = parts[0].view(np.uint64) & _MAGNITUDES == 0
            refuse_lost_groups(data, dtype, self.block, is_zeroed, NEGLIGIBLE)
        return sums

    def _run_encoder(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        rule = E4M3_OVER_GLOBAL
        kernel = catalog.float_encoder(KINDS[dtype], self.bits, self.block, rule)
        return ErrorSums(*kernel(data, *parts, self._bound_scale))

    def _run_search(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats
    ) -> ErrorSums:
        global_scale = float(self._bound_scale)
        return search_floats((data, *parts), dtype, importance, self.bits, self.block, global_scale)

    def _run_decoder(self, parts: Sequence[Bytes], dtype: str, out: Bytes, target: str) -> None:
        with np.errstate(over="ignore"):
            steps = E4M3 / self._bound_scale
        kernel = catalog.float_decoder(self.bits, self.block, KINDS[target], True)
        kernel(*parts, steps.view(np.uint8), out)


def rounded_to(dtype: str, value: float) -> float:
    with np.errstate(over="ignore"):
        return float(widen(narrow(np.array([value], np.float32), dtype), dtype)[0])
