"""Feeds the search kernels: importance in their layout, what to try, and whole tiles."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from streamq.containers.dtypes import Bytes, Floats

_TILE = 16  # Groups.
T = dict(
    power=1,
    floor=0.0,
    med=0.0,
    stiff=2.0,
    n=12,
    lo=-0.6,
    hi=2.2,
    shift=0.5,
    e4=(-2, 8),
    mx=(-2, -1, 1),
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


def _starts(bits: int) -> Floats:
    """Rows of how far to stretch a group over the codes, and by how many steps to shift it."""
    top, n = 2**bits - 1, np.arange(T["n"])
    stretch = T["lo"] + (T["hi"] - T["lo"]) * (n + 0.5) / n.size
    shift = (n * 0.618034 % 1 - 0.5) * 2 * T["shift"]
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
    tables, whole = _tables(importance, block), groups - groups % _TILE
    settings = block, T["stiff"] - 1, *settings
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
    from streamq.codecs.kernels.floats import KINDS
    from streamq.codecs.kernels.search.integers import integer_search

    kernel = integer_search(KINDS[dtype], grid)
    return _run(kernel, arrays, importance, bits, block, _starts(bits), bits)


def search_floats(
    arrays: Sequence[Bytes],
    dtype: str,
    importance: Floats,
    bits: int,
    block: int,
    global_scale: float | None,
) -> float:
    """The same for `float_encoder`. Without a global scale, scales are powers of two."""
    from streamq.codecs.kernels.floats import KINDS
    from streamq.codecs.kernels.search.microscaled import float_search

    powers = global_scale is None
    moves = np.array(T["mx"] if powers else [m for m in range(*T["e4"]) if m], np.int32)
    kernel = float_search(KINDS[dtype], bits, powers)
    return _run(kernel, arrays, importance, bits, block, moves, global_scale or 1.0)
