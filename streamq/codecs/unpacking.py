"""Decoders of quantized sources. Each gives the bytes of F32 values, or of BF16 rounded once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from streamq.codecs.codec import Codec, UnencodableError, refuse_non_finite
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import KINDS
from streamq.codecs.microscaled import Microscaled
from streamq.codecs.packed import Packed
from streamq.containers.dtypes import ITEM_SIZES, Bytes, Floats, widen

_LARGEST = float(np.finfo(np.float32).max)
_GROUPS_AT_ONCE = 4096  # Bounds the memory of a closer look.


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


def unpack_with(codec: Codec, parts: Sequence[Bytes], dtype: str, target: str = "BF16") -> Bytes:
    """What `codec.decode` gives, as `target`. `dtype` is that of affine scales and biases."""
    return _packed(codec).decode_to(target, parts, dtype)


def refuse_non_finite_codes(codec: Codec, parts: Sequence[Bytes], dtype: str) -> None:
    """Raise `UnencodableError` at the first value that `codec.decode` gives as NaN or infinity."""
    if not isinstance(codec, Packed):
        refuse_non_finite(codec.decode(parts, dtype).view(np.uint8), "F32")
        return
    groups = codec.count_values(parts, dtype) // codec.block
    suspects = _suspect_groups(codec, parts, dtype)
    for start in range(0, suspects.size, _GROUPS_AT_ONCE):
        chosen = suspects[start : start + _GROUPS_AT_ONCE]
        values = codec.decode([part.reshape(groups, -1)[chosen].ravel() for part in parts], dtype)
        if not (finite := np.isfinite(values)).all():
            first = int(np.argmin(finite))
            group, offset = divmod(first, codec.block)
            raise UnencodableError(int(chosen[group]) * codec.block + offset, float(values[first]))


def _packed(codec: Codec) -> Packed:
    if not isinstance(codec, Packed):
        raise ValueError(f"{codec.name} has no codes to unpack")
    return codec


def _suspect_groups(codec: Packed, parts: Sequence[Bytes], dtype: str) -> NDArray[np.intp]:
    """Groups with a NaN code, or a scale that some code would overflow. Real models have none."""
    if not isinstance(codec, Microscaled):
        scales, biases = (np.abs(widen(part, dtype)) for part in parts[1:])
        with np.errstate(over="ignore", invalid="ignore"):
            return np.flatnonzero(~np.isfinite(scales * (2**codec.bits - 1) + biases))
    codes, scale_bytes = parts
    safe = np.abs(codec.scale_values) < _LARGEST / np.nanmax(codec.code_values)
    nan_codes = codec.bits == 8 and (
        codes.max(initial=0) == 0xFF or codes.view(np.int8).max(initial=0) == 0x7F
    )
    if not nan_codes and safe[: int(scale_bytes.max(initial=0)) + 1].all():
        return np.empty(0, np.intp)
    suspect = ~safe[scale_bytes]
    if nan_codes:
        suspect |= ((codes & 0x7F) == 0x7F).reshape(-1, codec.block).any(axis=1)
    return np.flatnonzero(suspect)
