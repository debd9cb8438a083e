"""Picks one option for each unit, for the least total harm within a number of bytes.

This is a multiple-choice knapsack. A beam search solves it, guided by the relaxation in which a
unit may take part of a step. Every operation is exact or in a fixed order, so that all machines
pick alike.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_BEAM = 128


class Option(NamedTuple):
    size: int
    harm: float


def allocate(units: Sequence[Sequence[Option]], allowance: int) -> list[int]:
    """For each unit, the place of its option. `allowance` must hold the smallest of each."""
    useful = [_undominated(options) for options in units]
    menus = [[options[n] for n in own] for options, own in zip(units, useful, strict=True)]
    # The coarsest first, so that the fine ones can fill what those leave.
    order = sorted(range(len(units)), key=lambda unit: menus[unit][0].size - menus[unit][-1].size)
    relaxation = _Relaxation([menus[unit] for unit in order])
    spare = np.array([allowance - sum(menu[0].size for menu in menus)], np.int64)
    assert spare[0] >= 0
    harm, trail = np.zeros(1), []
    for place, unit in enumerate(order):
        menu = menus[unit]
        steps = np.array([option.size - menu[0].size for option in menu], np.int64)
        spare = (spare[:, None] - steps).ravel()
        harm = (harm[:, None] + [option.harm for option in menu]).ravel()
        kept = _frontier(spare, harm)
        promise = harm[kept] - relaxation.gain(place + 1, spare[kept])
        kept = kept[np.argsort(promise, kind="stable")[:_BEAM]]
        spare, harm = spare[kept], harm[kept]
        trail.append(kept)
    picks, state = [0] * len(units), 0
    for unit, kept in zip(reversed(order), reversed(trail), strict=True):
        state, option = divmod(int(kept[state]), len(menus[unit]))
        picks[unit] = useful[unit][option]
    return picks


def least_harms(units: Sequence[Sequence[Option]], allowances: Sequence[int]) -> list[float]:
    """A close lower bound on the harm of `allocate`'s picks, at a fraction of its cost."""
    menus = [[options[n] for n in _undominated(options)] for options in units]
    spare = np.array(allowances, np.int64) - sum(menu[0].size for menu in menus)
    most, least = (sum(menu[end].harm for menu in menus) for end in (0, -1))
    needed = sum(menu[-1].size - menu[0].size for menu in menus)
    harms = most - _Relaxation(menus).gain(0, spare)
    return list(map(float, np.where(spare < needed, harms, least)))


def _undominated(options: Sequence[Option]) -> list[int]:
    """By rising size and falling harm."""
    kept: list[int] = []
    for place in sorted(range(len(options)), key=options.__getitem__):
        if not kept or options[place].harm < options[kept[-1]].harm:
            kept.append(place)
    return kept


def _frontier(spare: NDArray[np.int64], harm: NDArray[np.float64]) -> NDArray[np.intp]:
    """The states that fit, and that no other beats in both respects."""
    order = np.lexsort((harm, -spare))[: np.count_nonzero(spare >= 0)]
    least = np.minimum.accumulate(harm[order])
    return np.asarray(order[np.concatenate([[True], least[1:] < least[:-1]])], np.intp)


def _rate(start: Option, end: Option) -> float:
    return (start.harm - end.harm) / (end.size - start.size)


def _convex_hull(menu: Sequence[Option]) -> list[Option]:
    hull: list[Option] = []
    for option in menu:
        while len(hull) > 1 and _rate(hull[-2], hull[-1]) <= _rate(hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull


class _Relaxation:
    def __init__(self, menus: Sequence[Sequence[Option]]) -> None:
        steps = sorted(
            (-_rate(start, end), unit, end.size - start.size)
            for unit, menu in enumerate(menus)
            for start, end in itertools.pairwise(_convex_hull(menu))
        )
        self._rates = np.array([-rate for rate, _, _ in steps], np.float64)
        self._units = np.array([unit for _, unit, _ in steps], np.int64)
        self._sizes = np.array([size for _, _, size in steps], np.int64)

    def gain(self, first_unit: int, spare: NDArray[np.int64]) -> NDArray[np.float64]:
        """The most harm that the units from this one on can shed with each number of bytes."""
        own = self._units >= first_unit
        rates, sizes = self._rates[own], self._sizes[own]
        spent, gained = (np.concatenate([[0], np.cumsum(each)]) for each in (sizes, rates * sizes))
        whole = np.searchsorted(spent, spare, side="right") - 1
        gain: NDArray[np.float64] = gained[whole] + np.append(rates, 0.0)[whole] * (
            spare - spent[whole]
        )
        return gain
