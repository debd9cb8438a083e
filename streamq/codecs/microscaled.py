"""MLX's float codecs: codes that are small floats, with a one-byte scale for each group.

The bytes are those of `mx.quantize`, but for groups that need a scale under 2^-127. MLX's scale
byte wraps round there and decodes to huge values; ours stays at 0. From F16 they are its bytes for
the same values in F32: it computes in F16, where small scales underflow.
"""

from collections.abc import Sequence

import numpy as np

from streamq.codecs.codec import ErrorSums, Part, refuse_lost_groups
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import E4M3_ALONE, KINDS, POWER_ABOVE
from streamq.codecs.packed import Packed
from streamq.codecs.search import search_floats
from streamq.containers.dtypes import Bytes, Floats, Shape

# Bits of a code, values in a group, and whether scales are powers of two.
MODES = {"mxfp4": (4, 32, True), "mxfp8": (8, 32, True), "nvfp4": (4, 16, False)}


def _signed(exponent_bits: int, fraction_bits: int) -> Floats:
    """The value of every code of a small float. ml_dtypes has them, but loads slowly."""
    steps = 2**fraction_bits
    exponent, fraction = np.divmod(np.arange(steps << exponent_bits), steps)
    bias = 2 ** (exponent_bits - 1) - 1
    sizes = (fraction / steps + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E2M1 = _signed(2, 1)
E4M3 = _signed(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


class Microscaled(Packed):
    version = 1
    takes_importance = True

    def __init__(self, name: str) -> None:
        self.name = name
        self.bits, self.block, self._powers = MODES[name]
        self.search_is_default = self.bits == 4  # At 8 bits, the first exponent is as good as any.
        self.code_values = E2M1 if self.bits == 4 else E4M3
        self.scale_values = E8M0 if self._powers else E4M3
        codes = "4-bit E2M1 floats, low nibble first" if self.bits == 4 else "E4M3fn floats"
        scales = "E8M0: byte b means 2^(b - 127)" if self._powers else "E4M3fn floats"
        self.description = (
            f"Parts: codes, scales. Codes are {codes}. Scales are {scales}. "
            f"value[i] = code[i] * scales[i // {self.block}], along the last axis."
        )

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        *rows, columns = shape
        return (
            Part("", "U32", (*rows, columns * self.bits // 32)),
            Part("scales", "U8", (*rows, columns // self.block)),
        )

    def encode(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        sums = super().encode(data, dtype, parts)
        if not self._powers:  # nvfp4 zeroes a group whose values are all under 0.006.
            refuse_lost_groups(data, dtype, self.block, parts[1] == 0)
        return sums

    def _run_encoder(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        rule = POWER_ABOVE if self._powers else E4M3_ALONE
        kernel = catalog.float_encoder(KINDS[dtype], self.bits, self.block, rule)
        return ErrorSums(*kernel(data, *parts, 1.0))

    def _run_search(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats
    ) -> ErrorSums:
        global_scale = None if self._powers else 1.0
        return search_floats((data, *parts), dtype, importance, self.bits, self.block, global_scale)

    def _run_decoder(self, parts: Sequence[Bytes], dtype: str, out: Bytes, target: str) -> None:
        kernel = catalog.float_decoder(self.bits, self.block, KINDS[target])
        kernel(*parts, self.scale_values.view(np.uint8), out)
