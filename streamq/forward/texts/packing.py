"""Packs passages into sequences of one length, with no padding and no token twice."""

import bisect
from collections.abc import Iterable

from streamq.forward.texts.passages import Passage


def packed(passages: Iterable[Passage], length: int) -> list[list[int]]:
    """Less than one sequence is left over. A sequence opens with a passage while any is left."""
    sequences: list[list[int]] = []
    whole: list[Passage] = []
    rests: list[Passage] = []  # Of passages that were cut.
    for passage in passages:
        full = len(passage) - len(passage) % length
        sequences += (passage[at : at + length] for at in range(0, full, length))
        if full < len(passage):
            (rests if full else whole).append(passage[full:])
    whole.sort(key=len)
    rests.sort(key=len)
    for _ in range(sum(map(len, whole + rests)) // length):
        sequence = (whole or rests).pop()
        while room := length - len(sequence):
            filler = _longest(rests, room) or _longest(whole, room) or (rests or whole).pop(0)
            sequence += filler[:room]
            if len(filler) > room:
                bisect.insort(rests, filler[room:], key=len)
        sequences.append(sequence)
    return sequences


def _longest(passages: list[Passage], room: int) -> Passage | None:
    fitting = bisect.bisect(passages, room, key=len)
    return passages.pop(fitting - 1) if fitting else None
