"""From MLX's mxfp4 to ggml's, without loss."""

from streamq.codecs.kernels import catalog
from streamq.containers.dtypes import Bytes


def repack_mxfp4(codes: Bytes, scales: Bytes, out: Bytes) -> None:
    """Fill `out` with MXFP4 blocks. Scale bytes are copied as they are, even MLX's NaN, 255."""
    if (codes.size, out.size) != (16 * scales.size, 17 * scales.size):
        raise ValueError(
            f"{scales.size} mxfp4 groups need {16 * scales.size} bytes of codes and "
            f"{17 * scales.size} of output, not {codes.size} and {out.size}"
        )
    catalog.mxfp4_repacker()(codes, scales, out)
