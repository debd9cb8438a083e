"""Names the value at fault where a codec's scales cannot reach up, or down, far enough."""

import numpy as np
from numpy.typing import NDArray

from streamq.codecs.codec import UnencodableError, VanishingError
from streamq.containers.dtypes import ITEM_SIZES, Bytes, Floats, widen

# Sound matrices have a stray group that is too small, and lose less by it than by rounding.
MOST_GROUPS_LOST = 0.01
_GROUPS_AT_ONCE = 4096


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
