"""What every codec provides. A codec sees values and shapes, never a tensor's name."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streamq.containers.dtypes import (
    ITEM_SIZES,
    Bytes,
    Floats,
    Shape,
    byte_size,
    narrow,
    numpy_dtype,
    widen,
)

# The least magnitude, as bits, that is not finite. E4M3 has only NaN.
_INFINITY_BITS = {
    "F8_E4M3": 0x7F,
    "F8_E5M2": 0x7C,
    "BF16": 0x7F80,
    "F16": 0x7C00,
    "F32": 0x7F80 << 16,
    "F64": 0x7FF0 << 48,
}
_RUN = 2**16  # Values that fit the L2 cache as float64.
# Sound matrices have a stray group that is too small, and lose less by it than by rounding.
MOST_GROUPS_LOST = 0.01
_GROUPS_AT_ONCE = 4096


class Part(NamedTuple):
    """One of the arrays that a codec stores for a tensor. The first holds the codes."""

    suffix: str
    dtype: str
    shape: Shape


class ErrorSums(NamedTuple):
    squared_error: float = 0.0
    squared_values: float = 0.0


class UnencodableError(Exception):
    """The value at flat position `index` cannot be stored."""

    def __init__(self, index: int, value: float) -> None:
        super().__init__(index, value)
        self.index = index
        self.value = value


class VanishingError(UnencodableError):
    """The value is too small for any scale, as are too many others."""


class Codec(ABC):
    name: str
    version: int  # Rises whenever the same input would give other bytes.
    block: int  # A row's length must be a multiple of this.
    description: str  # How to decode, for the manifest.
    encodes = True  # Or else it only keeps the codes of a source that has them.
    takes_importance = False
    needs_importance = False  # Without it, a model would be ruined.
    overfits_imatrix = False  # It would ruin columns that only the calibration text left idle.
    search_version = 1  # As `version`, for `encode_weighted`.
    search_is_default = False  # Whether `encode_weighted` was measured to lose less than `encode`.
    row_block = 0  # If not 0, it needs whole rows, in multiples of this but for a matrix's last.
    has_global_scale = False  # One number that follows from the peak of a group of tensors.
    has_input_scale = False  # The runtime scales its inputs by a number that calibration gives.
    repack_tolerance = 0.0  # The most by which `repack` moves a value.

    @property
    def quantizes(self) -> bool:
        """A copy does not, nor a change from one float type to another."""
        return self.block > 1 or self.row_block > 0

    def for_matrix(self, columns: int, global_scale: float | None) -> "Codec":
        """The codec to `encode` and `decode` with, where flat values do not say enough."""
        return self

    def with_first_search(self) -> Self:
        """For jobs that began before the search changed."""
        first = copy.copy(self)
        first.search_version = 1
        return first

    def global_scale(self, peak: float, dtype: str) -> float:
        raise NotImplementedError

    def keeps_codes_of(self, source: "Codec") -> bool:
        """Whether `repack` can take the other codec's parts without loss."""
        return source == self

    def repack(
        self, source: "Codec", own: Sequence[Bytes], dtype: str, parts: Sequence[Bytes]
    ) -> None:
        for part, data in zip(parts, own[: len(parts)], strict=True):
            part[:] = data

    @abstractmethod
    def parts(self, dtype: str, shape: Shape) -> tuple[Part, ...]: ...

    def empty_parts(self, dtype: str, shape: Shape) -> list[Bytes]:
        return [np.zeros(byte_size(p.dtype, p.shape), np.uint8) for p in self.parts(dtype, shape)]

    @abstractmethod
    def encode(self, data: Bytes, dtype: str, parts: Sequence[Bytes]) -> ErrorSums:
        """Fill `parts` from whole blocks of values, or raise `UnencodableError`."""

    def encode_weighted(
        self, data: Bytes, dtype: str, parts: Sequence[Bytes], importance: Floats
    ) -> ErrorSums:
        """As `encode`, for whole rows, sparing the columns with the most `importance`."""
        return self.encode(data, dtype, parts)

    @abstractmethod
    def decode(self, parts: Sequence[Bytes], dtype: str) -> NDArray[Any]:
        """The flat values: float32 for BF16, F16 and F32, and other dtypes as they are."""

    def smaller_blocks(self) -> tuple["Codec", ...]:
        """What to try, in order, for rows that `block` does not divide."""
        return ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Codec) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)


def _largest_bits(data: Bytes, dtype: str) -> int:
    """On the integer bits this needs no temporary array, and bfloat16 needs no conversion."""
    width = ITEM_SIZES[dtype]
    positive, negative = (int(data.view(f"{kind}{width}").max(initial=0)) for kind in "iu")
    return max(positive, negative & ((1 << (8 * width - 1)) - 1))


def _non_finite(data: Bytes, dtype: str) -> NDArray[np.bool_] | None:
    """Which values are NaN or infinite, if any is."""
    if dtype in ("C64", "F8_E8M0"):  # Neither is a sign and a magnitude.
        found: NDArray[np.bool_] = ~np.isfinite(data.view(numpy_dtype(dtype)))
        return found if found.any() else None
    if dtype not in _INFINITY_BITS or _largest_bits(data, dtype) < _INFINITY_BITS[dtype]:
        return None
    magnitudes = data.view(f"u{ITEM_SIZES[dtype]}") << 1  # Drops the sign.
    return np.asarray(magnitudes >= _INFINITY_BITS[dtype] << 1)


def refuse_non_finite(data: Bytes, dtype: str) -> None:
    if (found := _non_finite(data, dtype)) is not None:
        index = int(np.argmax(found))
        value = data.view(numpy_dtype(dtype))[index]
        raise UnencodableError(index, float(abs(value) if dtype == "C64" else value))


def without_non_finite(data: Bytes, dtype: str, value: float = 0.0) -> tuple[Bytes, int]:
    """With `value` in place of each NaN and infinity, and their count. `data` stays as it is."""
    if (found := _non_finite(data, dtype)) is None:
        return data, 0
    items = data.reshape(found.size, -1).copy()
    np.copyto(items, narrow(np.array([value], np.float32), dtype), where=found[:, None])
    return items.ravel(), int(np.count_nonzero(found))


def largest_magnitude(data: Bytes, dtype: str) -> float:
    """Raises `UnencodableError` if a value is not finite."""
    bits = _largest_bits(data, dtype)
    if bits >= _INFINITY_BITS[dtype]:
        refuse_non_finite(data, dtype)
    return float(widen(np.array([bits], f"u{ITEM_SIZES[dtype]}").view(np.uint8), dtype)[0])


def measure_error(data: Bytes, dtype: str, decoded: Floats) -> ErrorSums:
    """Error sums in float64: slow beside a kernel's, but they cannot overflow."""
    width = ITEM_SIZES[dtype]
    error = energy = 0.0
    for start in range(0, decoded.size, _RUN):
        exact = widen(data[start * width : (start + _RUN) * width], dtype).astype(np.float64)
        error += float(np.square(decoded[start : start + _RUN] - exact).sum())
        energy += float(np.square(exact).sum())
    return ErrorSums(error, energy)


def refuse_overflow(data: Bytes, dtype: str, block: int, decoded: Floats, first: int = 0) -> None:
    """`decoded` starts at block `first` of `data`, which is finite."""
    if not (finite := np.isfinite(decoded)).all():
        number = first + int(np.argmin(finite)) // block
        raise UnencodableError(*_largest_in(data, dtype, block, number))


def refuse_lost_groups(
    data: Bytes, dtype: str, block: int, is_zeroed: NDArray[np.bool_], negligible: float = 0.0
) -> None:
    """A group that decodes to zeros is lost if it had a value above `negligible`."""
    allowed, zeroed = MOST_GROUPS_LOST * is_zeroed.size, np.flatnonzero(is_zeroed)
    if zeroed.size <= allowed:
        return
    groups, lost = data.reshape(is_zeroed.size, -1), list[int]()
    for start in range(0, zeroed.size, _GROUPS_AT_ONCE):
        some = zeroed[start : start + _GROUPS_AT_ONCE]
        lost += some[np.abs(widen(groups[some], dtype)).max(axis=1) > negligible].tolist()
        if len(lost) > allowed:
            raise VanishingError(*_largest_in(data, dtype, block, lost[0]))


def _largest_in(data: Bytes, dtype: str, block: int, number: int) -> tuple[int, float]:
    values = widen(data.reshape(-1, block * ITEM_SIZES[dtype])[number], dtype)
    largest = int(np.argmax(np.abs(values)))
    return number * block + largest, float(values[largest])
