"""Feeds the search kernels: importance in their layout, their starts, and whole tiles."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from streamq.codecs.codec import ErrorSums
from streamq.containers.dtypes import Bytes, Floats

_TILE = 16  # Groups.
T = dict(
    power=1,
    floor=0.0,
    med=0.0,
    stiff=2.0,
    pull=3.0,
    refits=2,
    tries=1,
    n=14,
    lo=-0.6,
    hi=2.2,
    shift=0.5,
)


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


def _tables(importance: Floats, block: int) -> tuple[Bytes, Bytes]:
    """Importance as given and as the search follows it, with a line for each place in a group."""
    given = _shares(importance.astype(np.float32).reshape(-1, block).T)
    tempered = given ** np.float32(T["power"])
    tempered = _shares(
        tempered
        + np.float32(T["med"]) * np.median(tempered, axis=0)
        + np.float32(T["floor"]) * tempered.mean(0)
        + np.float32(2.0**-16)
    )
    wrapped = np.arange(given.shape[1] + _TILE) % given.shape[1]
    return given.take(wrapped, 1).ravel().view(np.uint8), tempered.take(wrapped, 1).ravel().view(
        np.uint8
    )


def starts(bits: int) -> Floats:
    """Rows of how far to stretch a group over the codes, and by how many steps to shift it."""
    top, n = 2**bits - 1, np.arange(T["n"])
    stretch = T["lo"] + (T["hi"] - T["lo"]) * (n + 0.5) / n.size
    shift = (n * 0.618034 % 1 - 0.5) * 2 * T["shift"]
    return np.stack([1 + stretch / top, shift], axis=1).astype(np.float32)


def run_search(
    kernel: Callable[..., tuple[float, float]],
    arrays: Sequence[Bytes],
    groups: int,
    importance: Floats,
    block: int,
    *settings: object,
) -> ErrorSums:
    """`arrays` are the values and then the parts, each with the same bytes for every group."""
    tables, whole = _tables(importance, block), groups - groups % _TILE
    by_group = [array.reshape(groups, array.size // groups) for array in arrays]
    error, energy = kernel(*(a[:whole].ravel() for a in by_group), *tables, 0, block, *settings)
    if whole < groups:
        tiles = [np.pad(array[whole:], ((0, -groups % _TILE), (0, 0))) for array in by_group]
        more = kernel(*(tile.ravel() for tile in tiles), *tables, whole, block, *settings)
        error, energy = error + more[0], energy + more[1]
        for array, tile in zip(by_group[1:], tiles[1:], strict=True):
            array[whole:] = tile[: groups - whole]
    return ErrorSums(error, energy)


def search_integers(
    data: Bytes,
    dtype: str,
    parts: Sequence[Bytes],
    importance: Floats,
    bits: int,
    block: int,
    grid: int,
) -> ErrorSums:
    from streamq.codecs.kernels.floats import KINDS
    from streamq.codecs.kernels.search.integers import integer_search

    groups = parts[0].size * 8 // (bits * block)
    kernel = integer_search(KINDS[dtype], grid)
    return run_search(
        kernel,
        (data, *parts),
        groups,
        importance,
        block,
        bits,
        starts(bits),
        T["stiff"],
        T["pull"],
        T["refits"],
        T["tries"],
    )
