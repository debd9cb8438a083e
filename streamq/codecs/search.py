"""Feeds the search kernels: importance in their layout, what to try, and whole tiles."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import BIASED, KINDS
from streamq.containers.dtypes import Bytes, Floats

_TILE = 16  # Groups.
_STARTS = 12
# Importance is a sample or an estimate, so no column counts for nothing: each gains a share of its
# group's median, and a share of its group's greatest that float32 sums can still see.
_MEDIAN_SHARE, _LEAST_SHARE = np.float32(0.25), np.float32(2.0**-16)
# What to add to a scale's byte. Eight steps of E4M3 double it.
_POWER_MOVES = np.array([-2, -1, 1], np.int32)
_E4M3_MOVES = np.array([-4, -3, -2, -1, 1, 2, 3, 4, 5, 6], np.int32)


def check_importance(importance: Floats, count: int, block: int) -> None:
    columns = importance.size
    if importance.ndim != 1 or not columns or columns % block or count % columns:
        raise ValueError(
            f"importance of shape {importance.shape} does not fit {count} values "
            f"in whole rows of groups of {block}"
        )
    if not 0 <= importance.min() <= importance.max() < math.inf:
        raise ValueError("importance must be finite and not negative")


def _shares(groups: Floats) -> Floats:
    """Of each group's greatest. A group that is all zero has equal shares."""
    most = groups.max(axis=0)
    shares: Floats = np.divide(groups, most, out=np.ones_like(groups), where=most > 0)
    return shares


@functools.lru_cache(maxsize=2)  # Neighbouring pieces mostly share their importance.
def _tables(importance: bytes, block: int) -> list[Bytes]:
    """Importance as given and as the search follows it, with a line for each place in a group."""
    given = _shares(np.frombuffer(importance, np.float32).reshape(-1, block).T)
    median = np.sort(given, axis=0)[block // 2]
    tempered = _shares(given + (median * _MEDIAN_SHARE + _LEAST_SHARE))
    wrapped = np.arange(given.shape[1] + _TILE) % given.shape[1]
    return [table.take(wrapped, axis=1).ravel().view(np.uint8) for table in (given, tempered)]


@functools.cache
def _starts(bits: int, has_bias: bool) -> Floats:
    """Rows of a factor that stretches a group over the codes, and of a shift in steps.

    With no bias to move, only the scale can bring a value onto the grid, so it ranges further.
    """
    top, n = 2**bits - 1, np.arange(_STARTS)
    # The most steps to leave unused, and the most to clip.
    spare, clipped = (max(0.7, 0.06 * top), 3.5) if has_bias else (max(2, 0.1 * top), 8)
    stretch = (spare + clipped) * (n + 0.5) / _STARTS - spare
    shift = n * 0.618034 % 1 - 0.5  # The golden ratio spreads them evenly.
    return np.stack([1 + stretch / top, shift], axis=1).astype(np.float32)


def _run(
    kernel: Callable[..., float],
    arrays: Sequence[Bytes],
    importance: Floats,
    bits: int,
    block: int,
    *settings: object,
) -> float:
    """`arrays` are the values, the codes and the other parts, with equal bytes for each group."""
    groups = arrays[1].size * 8 // (bits * block)
    tables = _tables(importance.astype(np.float32).tobytes(), block)
    whole = groups - groups % _TILE
    settings = block, *settings
    by_group = [array.reshape(groups, array.size // groups) for array in arrays]
    error = kernel(*(array[:whole].ravel() for array in by_group), *tables, 0, *settings)
    if whole < groups:
        tiles = [np.zeros((_TILE, array.shape[1]), np.uint8) for array in by_group]
        for array, tile in zip(by_group, tiles, strict=True):
            tile[: groups - whole] = array[whole:]
        error += kernel(*(tile.ravel() for tile in tiles), *tables, whole, *settings)
        for array, tile in zip(by_group[1:], tiles[1:], strict=True):
            array[whole:] = tile[: groups - whole]
    return error


def search_integers(
    arrays: Sequence[Bytes], dtype: str, importance: Floats, bits: int, block: int, grid: int
) -> float:
    """Improve on the arrays of `rtn_encoder`, and give the sum of squared errors."""
    kernel = catalog.integer_search(KINDS[dtype], grid)
    return _run(kernel, arrays, importance, bits, block, _starts(bits, grid == BIASED), bits)


def search_floats(
    arrays: Sequence[Bytes],
    dtype: str,
    importance: Floats,
    bits: int,
    block: int,
    global_scale: float | None,
) -> float:
    """The same for `float_encoder`. Without a global scale, scales are powers of two."""
    powers = global_scale is None
    moves = _POWER_MOVES if powers else _E4M3_MOVES
    kernel = catalog.float_search(KINDS[dtype], bits, powers)
    return _run(kernel, arrays, importance, bits, block, moves, global_scale or 1.0)
