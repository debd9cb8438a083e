"""Finds NaN and infinity in codes that are repacked, and so are never decoded on their way."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from streamq.codecs.affine import Affine
from streamq.codecs.codec import Codec, UnencodableError
from streamq.codecs.ggml import GgmlCodec
from streamq.codecs.microscaled import Microscaled
from streamq.codecs.packed import Packed
from streamq.containers.dtypes import Bytes, Floats, narrow, widen

_LARGEST = float(np.finfo(np.float32).max)
_VALUES_AT_ONCE = 2**18  # Bounds the memory of a closer look.

_Groups = NDArray[np.intp]


def refuse_non_finite_codes(codec: Codec, parts: Sequence[Bytes], dtype: str) -> None:
    """Raise `UnencodableError` at the first value that `codec.decode` gives as NaN or infinity."""
    for groups, values in _spoilt_groups(codec, parts, dtype):
        raise _fault(groups, values)


def without_non_finite_codes(
    codec: Codec, parts: Sequence[Bytes], dtype: str
) -> tuple[list[Bytes], int]:
    """Parts that hold zero for each such value and all others as they were, and the count."""
    mended, count = list(parts), 0
    for groups, values in _spoilt_groups(codec, parts, dtype):
        mended = mended if count else [part.copy() for part in parts]
        count += int(np.count_nonzero(~np.isfinite(values)))
        wanted = np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0).ravel()
        fresh = codec.empty_parts(dtype, wanted.shape)  # Zero bytes mean zeros in every codec.
        # What is left of a group of floats lies on a grid that the encoder finds again. An affine
        # group has a rest only where it reaches past float32, and need not have a code for zero.
        if wanted.any() and codec.encodes and not isinstance(codec, Affine):
            with suppress(UnencodableError):
                codec.encode(narrow(wanted, dtype), dtype, fresh)
        if not np.array_equal(codec.decode(fresh, dtype), wanted):
            raise _fault(groups, values)
        for part, own in zip(mended, fresh, strict=True):
            part.reshape(-1, own.size // groups.size)[groups] = own.reshape(groups.size, -1)
    return mended, count


def _fault(groups: _Groups, values: Floats) -> UnencodableError:
    block, first = values.shape[1], int(np.argmin(np.isfinite(values[0])))
    return UnencodableError(int(groups[0]) * block + first, float(values[0, first]))


def _spoilt_groups(
    codec: Codec, parts: Sequence[Bytes], dtype: str
) -> Iterator[tuple[_Groups, Floats]]:
    """A few at a time, with a row of values for each."""
    if isinstance(codec, GgmlCodec):
        count = parts[0].size // codec.block_bytes
        suspects = np.arange(count)
    else:
        assert isinstance(codec, Packed)
        count = codec.count_values(parts, dtype) // codec.block
        suspects = _suspect_groups(codec, parts, dtype)
    step = _VALUES_AT_ONCE // codec.block
    for start in range(0, suspects.size, step):
        groups = suspects[start : start + step]
        own = [part.reshape(count, -1).take(groups, axis=0).ravel() for part in parts]
        values = codec.decode(own, dtype).reshape(groups.size, -1)
        if not (finite := np.isfinite(values)).all():
            is_spoilt = ~finite.all(axis=1)
            yield groups[is_spoilt], values[is_spoilt]


def _suspect_groups(codec: Packed, parts: Sequence[Bytes], dtype: str) -> _Groups:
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
