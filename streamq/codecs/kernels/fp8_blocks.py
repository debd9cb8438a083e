"""The kernel for E4M3fn matrices with a float32 scale for each rectangular block."""

from typing import Any

from numba import float32, intp, uint8

from streamq.codecs.kernels.compiler import READ, WRITE, Kernel, specialized
from streamq.codecs.kernels.floats import BF16, F32, STEP, load_factor, store_pairs, store_run
from streamq.codecs.kernels.minifloats import E4M3_GAIN, load_e4m3_pairs, widen_e4m3
from streamq.codecs.kernels.simd import load

_INFINITY = float("inf")


@specialized(READ, READ, WRITE, intp, intp, intp, intp)
def block_decoder() -> Kernel:
    """The kernel writes BF16."""

    def decode(
        codes: Any, scales: Any, decoded: Any, columns: int, height: int, width: int, first_row: int
    ) -> None:
        across = (columns + width - 1) // width
        for row in range(codes.size // columns):
            first_scale, row_end = (first_row + row) // height * across, (row + 1) * columns
            index = row * columns
            for block in range(across):
                scale = load_factor(scales, first_scale + block, F32)
                end = min(index + width, row_end)
                factor = scale * float32(E4M3_GAIN)  # Exact, unless it overflows.
                if abs(factor) < _INFINITY:
                    while index + STEP <= end:
                        even, odd = load_e4m3_pairs(codes, index)
                        store_pairs(decoded, index, even * factor, odd * factor)
                        index += STEP
                while index < end:
                    value = widen_e4m3(load(codes, index, uint8, 1)) * scale
                    store_run(decoded, index, value, BF16)
                    index += 1

    return decode
