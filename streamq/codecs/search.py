"""Feeds the search kernels: importance in their layout, what to try, and whole tiles."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from streamq.codecs.codec import ErrorSums
from streamq.codecs.kernels import catalog
from streamq.codecs.kernels.constants import BIASED, KINDS, LEAST_SHARE, MEDIAN_SHARE, PAIR_LINES
from streamq.codecs.search_starts import first_starts, starts
from streamq.containers.dtypes import Bytes, Floats

_TILE = 16  # Groups.
_CACHE_LINE = 64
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
    tempered = _shares(given + (median * np.float32(MEDIAN_SHARE) + np.float32(LEAST_SHARE)))
    wrapped = np.arange(given.shape[1] + _TILE) % given.shape[1]
    return [table.take(wrapped, axis=1).ravel().view(np.uint8) for table in (given, tempered)]


def _room_for_table(groups: int, block: int) -> Bytes:
    """For kernels/search/importance.py. A load that spans two cache lines takes twice as long."""
    last_start = groups - math.gcd(groups, _TILE)  # Of a tile, within a row.
    size = (block // 2 * PAIR_LINES + 2) * 4 * _TILE * (1 + -(-last_start // _TILE))
    room = np.empty(size + _CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % _CACHE_LINE :][:size]


def _run(
    kernel: Callable[..., float | tuple[float, float]],
    arrays: Sequence[Bytes],
    tables: Sequence[Bytes],
    bits: int,
    block: int,
    *settings: object,
) -> ErrorSums:
    """`arrays` are the values, the codes and the other parts, with equal bytes for each group."""

    def call(own: Iterable[Bytes], skipped: int) -> ErrorSums:
        sums = kernel(*own, *tables, skipped, block, *settings)
        return ErrorSums(*sums) if isinstance(sums, tuple) else ErrorSums(sums)

    groups = arrays[1].size * 8 // (bits * block)
    if (whole := groups - groups % _TILE) == groups:
        return call(arrays, 0)
    by_group = [array.reshape(groups, array.size // groups) for array in arrays]
    most = call((array[:whole].ravel() for array in by_group), 0)
    tiles = [np.zeros((_TILE, array.shape[1]), np.uint8) for array in by_group]
    for array, tile in zip(by_group, tiles, strict=True):
        tile[: groups - whole] = array[whole:]
    rest = call((tile.ravel() for tile in tiles), whole)
    for array, tile in zip(by_group[1:], tiles[1:], strict=True):
        array[whole:] = tile[: groups - whole]
    return ErrorSums(most[0] + rest[0], most[1] + rest[1])


def search_integers(
    arrays: Sequence[Bytes],
    dtype: str,
    importance: Floats,
    bits: int,
    block: int,
    grid: int,
    version: int,
) -> ErrorSums:
    """Fill the arrays of `rtn_encoder`. Version 1 improves on them, and sums only the errors."""
    if version == 1:
        kernel = catalog.first_integer_search(KINDS[dtype], grid)
        tables = _tables(importance.astype(np.float32).tobytes(), block)
        return _run(kernel, arrays, tables, bits, block, first_starts(bits, grid == BIASED), bits)
    row = np.ascontiguousarray(importance, np.float32).view(np.uint8)
    tables = [row, _room_for_table(importance.size // block, block)]
    kernel = catalog.integer_search(KINDS[dtype], grid)
    return _run(kernel, arrays, tables, bits, block, *starts(grid, bits, block), bits)


def search_floats(
    arrays: Sequence[Bytes],
    dtype: str,
    importance: Floats,
    bits: int,
    block: int,
    global_scale: float | None,
) -> ErrorSums:
    """As version 1, for `float_encoder`. Without a global scale, scales are powers of two."""
    powers = global_scale is None
    moves = _POWER_MOVES if powers else _E4M3_MOVES
    kernel = catalog.float_search(KINDS[dtype], bits, powers)
    tables = _tables(importance.astype(np.float32).tobytes(), block)
    return _run(kernel, arrays, tables, bits, block, moves, global_scale or 1.0)
