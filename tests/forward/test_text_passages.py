"""Taking passages from a long text and packing them, with words that are their own tokens."""

import io
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamq.forward.texts.order import spread
from streamq.forward.texts.packing import packed
from streamq.forward.texts.passages import PassageReader

pytestmark = pytest.mark.quick

START = -1


def encode(text):
    return [int(word) for word in text.split()]


def numbered(count, gap=" "):
    return io.BytesIO(gap.join(f"{n:06}" for n in range(count)).encode())


@given(st.integers(0, 3000))
def test_the_order_has_each_number_once(count):
    assert sorted(spread(count)) == list(range(count))


@given(st.integers(1, 3000), st.integers(2, 1500), st.sampled_from([" ", "\r\n", " \n\n"]))
def test_passages_give_what_is_wanted_or_all_and_nothing_twice(words, wanted, gap):
    passages = PassageReader(encode, None, 32).spread_over(numbered(words, gap), wanted)
    tokens = [token for passage in passages for token in passage]
    assert len(set(tokens)) == len(tokens) == min(words, wanted)
    assert all(own == list(range(own[0], own[0] + len(own))) for own in passages)


def test_a_long_text_is_sampled_evenly_and_hardly_tokenized():
    seen = []
    reader = PassageReader(lambda text: seen.append(encode(text)) or seen[-1], START, 512)
    passages = reader.spread_over(numbered(1_000_000), 20 * 512)
    assert [(own[0], own[1] // 50_000) for own in passages] == [(START, n) for n in range(20)]
    assert sum(map(len, seen)) < 1.4 * 20 * 512


@given(st.text("aé世🦙", min_size=200, max_size=400))
def test_no_character_is_cut(text):
    reader = PassageReader(lambda own: list(map(ord, own)), None, 8)
    passages = reader.spread_over(io.BytesIO(text.encode()), 40)
    assert all("".join(map(chr, own)) in text for own in passages)
    assert sum(map(len, passages)) == 40


@given(st.lists(st.integers(1, 100), max_size=60), st.integers(2, 40))
def test_packing_wastes_less_than_a_sequence(sizes, length):
    passages = [[(number, place) for place in range(size)] for number, size in enumerate(sizes)]
    sequences = packed(passages, length)
    assert [len(own) for own in sequences] == [length] * (sum(sizes) // length)
    assert set(Counter(token for own in sequences for token in own).values()) <= {1}


@given(st.lists(st.integers(1, 32), min_size=40, max_size=80))
def test_sequences_of_short_passages_mostly_open_with_one(sizes):
    sequences = packed([list(range(size)) for size in sizes], 32)
    assert sum(own[0] == 0 for own in sequences) >= 0.75 * len(sequences)
