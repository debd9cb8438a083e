"""From the 4-bit codes of other formats to ggml's."""

from collections.abc import Sequence

import numpy as np

from streamq.codecs.affine import Centered
from streamq.codecs.kernels import catalog
from streamq.codecs.losses import refuse_overflow
from streamq.containers.dtypes import Bytes, widen

# F16 holds a BF16 scale exactly down to 2^-17. Below, it is off by 2^-25 at most, times a code.
INT4_TOLERANCE = 2.0**-22


def repack_mxfp4(codes: Bytes, scales: Bytes, out: Bytes) -> None:
    """Fill `out` with MXFP4 blocks. Scale bytes are copied as they are, even MLX's NaN, 255."""
    if (codes.size, out.size) != (16 * scales.size, 17 * scales.size):
        raise ValueError(
            f"{scales.size} mxfp4 groups need {16 * scales.size} bytes of codes and "
            f"{17 * scales.size} of output, not {codes.size} and {out.size}"
        )
    catalog.mxfp4_repacker()(codes, scales, out)


def repack_int4(source: Centered, own: Sequence[Bytes], dtype: str, out: Bytes) -> None:
    """Fill `out` with Q4_0 blocks, whose nibbles lie as MXFP4's do."""
    with np.errstate(over="ignore"):
        scales = widen(own[1], dtype).astype("<f2").repeat(source.block // 32)
    if not np.isfinite(scales).all():
        refuse_overflow(source.decode(own, dtype).view(np.uint8), "F32", 32, scales.repeat(32))
    nibbles, blocks = np.empty((scales.size, 17), np.uint8), out.reshape(scales.size, 18)
    repack_mxfp4(own[0], np.zeros(scales.size, np.uint8), nibbles.ravel())
    blocks[:, :2], blocks[:, 2:] = scales.view(np.uint8).reshape(-1, 2), nibbles[:, 1:]
