"""Decoders of quantized sources. Each gives the bytes of F32 values, or of BF16 rounded once."""

from collections.abc import Sequence

import numpy as np

from streamq.codecs.codec import Codec
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import KINDS
from streamq.codecs.packed import Packed
from streamq.containers.dtypes import ITEM_SIZES, Bytes, Floats, narrow

_VALUES_AT_ONCE = 2**17  # So that the temporary arrays stay small.


def unpack_fp8(
    codes: Bytes,
    scales: Floats,
    rows: int,
    columns: int,
    block_rows: int,
    block_columns: int,
    first_row: int,
    target: str = "BF16",
) -> Bytes:
    """E4M3fn codes times the scale of their block.

    `scales` has the block rows that cover these rows, which start at `first_row` of the first.
    """
    if min(rows, columns) < 0 or block_columns < 1 or not 0 <= first_row < block_rows:
        raise ValueError(
            f"{rows} x {columns} codes cannot start at row {first_row} of a block of "
            f"{block_rows} x {block_columns}"
        )
    if codes.size != rows * columns:
        raise ValueError(f"{rows} x {columns} FP8 codes cannot be {codes.size} bytes")
    if codes.size == 0:
        return np.empty(0, np.uint8)
    shape = (-(-(first_row + rows) // block_rows), -(-columns // block_columns))
    if scales.dtype != np.float32 or scales.shape != shape:
        raise ValueError(f"expected float32 scales {shape}, not {scales.dtype} {scales.shape}")

    out = np.empty(ITEM_SIZES[target] * codes.size, np.uint8)
    # A block may be declared larger than any integer that the kernel takes.
    block = min(block_rows, first_row + rows), min(block_columns, columns)
    decode = catalog.fp8_decoder(KINDS[target])
    decode(codes, scales.ravel().view(np.uint8), out, columns, *block, first_row)
    return out


def unpack_int8(codes: Bytes, scales: Floats, out: Bytes, target: str) -> None:
    """Signed bytes times their scale. `codes` has a row for each of `scales`."""
    rows = out.reshape(-1, codes.shape[1] * ITEM_SIZES[target])
    step = max(1, _VALUES_AT_ONCE // codes.shape[1])
    for run in (slice(start, start + step) for start in range(0, len(codes), step)):
        with np.errstate(over="ignore", invalid="ignore"):  # The caller finds what is not finite.
            values = codes[run].view(np.int8) * scales[run, None]
        rows[run] = narrow(values.ravel(), target).reshape(len(values), -1)


def unpack_with(codec: Codec, parts: Sequence[Bytes], dtype: str, target: str = "BF16") -> Bytes:
    """What `codec.decode` gives, as `target`. `dtype` is that of affine scales and biases."""
    if not isinstance(codec, Packed):
        raise ValueError(f"{codec.name} has no codes to unpack")
    return codec.decode_to(target, parts, dtype)
