"""The allocator, against trying every combination."""

import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamq.budget.allocation import Option, allocate, least_harms

pytestmark = pytest.mark.quick

options = st.builds(Option, st.integers(0, 40), st.integers(0, 1000).map(float))
small_units = st.lists(st.lists(options, min_size=1, max_size=4), min_size=1, max_size=5)


def totals(chosen):
    return sum(option.size for option in chosen), math.fsum(option.harm for option in chosen)


def outcome(units, allowance):
    picks = allocate(units, allowance)
    return totals([own[pick] for own, pick in zip(units, picks, strict=True)])


@given(small_units, st.integers(0, 120))
def test_no_combination_that_fits_does_less_harm(units, spare):
    allowance = spare + sum(min(own).size for own in units)
    size, harm = outcome(units, allowance)
    every = map(totals, itertools.product(*units))
    assert size <= allowance
    assert (harm, size) == min((harm, size) for size, harm in every if size <= allowance)


@given(small_units, st.integers(0, 120))
def test_the_forecast_is_a_lower_bound_that_is_exact_at_both_ends(units, spare):
    least, most = (sum(pick(own).size for own in units) for pick in (min, max))
    sizes = least, least + spare, most
    exact, bounds = [outcome(units, size)[1] for size in sizes], least_harms(units, sizes)
    assert bounds[::2] == exact[::2]
    assert exact[2] - 1e-6 <= bounds[1] <= exact[1] + 1e-6


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.floats(2.5, 7))
def test_a_model_s_worth_of_units_fills_the_allowance_and_beats_uniform(seed, bits):
    draw, widths = random.Random(seed), (2, 3, 4, 5, 6, 8)
    counts = [draw.choice((1, 3, 8)) * 2**24 for _ in range(60)] + [2**30]
    units = [
        [Option(count * width // 8, harm / 4**width) for width in widths]
        for count in counts
        for harm in [draw.lognormvariate(0, 1)]
    ]
    allowance = int(sum(counts) * bits / 8)
    size, harm = outcome(units, allowance)
    assert 0.99 * allowance <= size <= allowance
    uniform = max(place for place, width in enumerate(widths) if width <= bits)
    assert harm <= totals([own[uniform] for own in units])[1]
