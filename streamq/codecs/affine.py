"""MLX's affine codec: unsigned codes, with a scale and a bias for each group."""

import math
from collections.abc import Sequence

import numpy as np

from streamq.codecs.codec import (
    Codec,
    ErrorSums,
    Part,
    UnencodableError,
    measure_error,
    refuse_non_finite,
)
from streamq.containers.dtypes import (
    ITEM_SIZES,
    Bytes,
    Floats,
    Shape,
    widen,
)

WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)


class Affine(Codec):
    version = 1

    def __init__(self, bits: int, group_size: int) -> None:
        self.bits = bits
        self.block = group_size
        self.name = f"affine-{bits}-g{group_size}"
        self.description = (
            f"Parts: codes, scales, biases. Each row of codes is one little-endian bit stream of "
            f"unsigned {bits}-bit codes. value[i] = code[i] * scales[i // {group_size}] + "
            f"biases[i // {group_size}], along the last axis."
        )

    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]:
        *rows, columns = shape
        groups = (*rows, columns // self.block)
        return (
            Part("", "U32", (*rows, columns * self.bits // 32)),
            Part("scales", dtype, groups),
            Part("biases", dtype, groups),
        )

    def smaller_blocks(self) -> tuple[Codec, ...]:
        return tuple(Affine(self.bits, size) for size in GROUP_SIZES[::-1] if size < self.block)

    def encode(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        from streamq.codecs.kernels import affine, floats

        self._check_sizes(data.size // ITEM_SIZES[dtype], dtype, parts)
        kernel = affine.rtn_encoder(floats.KINDS[dtype], self.bits, self.block)
        sums = ErrorSums(*kernel(data, *parts))
        if math.isfinite(sum(sums)):
            return sums
        # Any NaN or infinity reaches the sums, so the kernel needs no check of its own.
        refuse_non_finite(data, dtype)
        decoded = self.decode(parts, dtype)
        if not (finite := np.isfinite(decoded)).all():
            group = int(np.argmin(finite)) // self.block
            values = widen(data.reshape(decoded.size // self.block, -1)[group], dtype)
            largest = int(np.argmax(np.abs(values)))
            raise UnencodableError(group * self.block + largest, float(values[largest]))
        return measure_error(data, dtype, decoded)

    def decode(self, parts: Sequence[Bytes], dtype: str) -> Floats:
        from streamq.codecs.kernels import affine, floats

        decoded = np.empty(parts[0].size * 8 // self.bits, np.float32)
        self._check_sizes(decoded.size, dtype, parts)
        affine.decoder(floats.KINDS[dtype], self.bits, self.block)(*parts, decoded.view(np.uint8))
        return decoded

    def _check_sizes(self, count: int, dtype: str, parts: Sequence[Bytes]) -> None:
        """Kernels trust their arguments."""
        grid_bytes = count // self.block * ITEM_SIZES[dtype]
        expected = [count * self.bits // 8, grid_bytes, grid_bytes]
        if count % self.block or [part.size for part in parts] != expected:
            raise ValueError(f"{self.name} needs whole groups, and parts of {expected} bytes")
