"""Reorders mxfp4 nibbles: MLX pairs values 2j and 2j + 1 in a byte, and ggml j and j + 16."""

from typing import Any

from numba import uint8, uint16

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, specialized
from streamq.codecs.kernels.simd import convert, load, store


@specialized(READ, READ, WRITE)
def mxfp4_repacker() -> Kernel:
    def repack(codes: Any, scales: Any, out: Any) -> None:
        for block in range(scales.size):
            early = convert(load(codes, 16 * block, uint8, 8), uint16)
            late = convert(load(codes, 16 * block + 8, uint8, 8), uint16)
            low, high = (early | (early << 4)) & 0x0F0F, ((late << 4) | (late << 8)) & 0xF0F0
            store(out, 17 * block, load(scales, block, uint8, 1))
            store(out, 17 * block + 1, low | high)

    return repack
