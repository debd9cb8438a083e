"""Takes tokens from all over one long text, and tokenizes little more than it takes."""

import codecs
import itertools
import os
import re
from collections.abc import Callable
from typing import BinaryIO

Passage = list[int]

_UNSETTLED = 16  # The last tokens of a part of a text may change with what follows.
_REACH = 512  # How far a passage moves to begin with a line or a word.
_LONGEST_CHARACTER = 4
_BEGINNINGS = (rb"(?<=\n)", rb" ", rb"[^\x80-\xbf]")


class PassageReader:
    def __init__(self, encode: Callable[[str], list[int]], start: int | None, length: int) -> None:
        self._encode, self._start, self._length = encode, start, length
        self._bytes_for_a_token = 4.0

    def spread_over(self, stream: BinaryIO, count: int) -> list[Passage]:
        """`count` tokens, or all. Each of some equal parts of the text gives its first ones."""
        size = stream.seek(0, os.SEEK_END)
        parts = sequences = -(-count // self._length)
        while parts > 1:
            marks = [min(count, part * sequences // parts * self._length) for part in range(parts)]
            passages, begin = [], 0
            for done, mark in itertools.pairwise([*marks, count]):
                reach = min(_REACH, size // parts // 8)
                end = size if mark == count else _edge(stream, size * mark // count, reach)
                passages.append(self.first(stream, mark - done, begin, end))
                if len(passages[-1]) < mark - done:
                    break
                begin = end
            else:
                return passages
            parts = -(-parts // 4)  # The text has little to spare. Longer parts even that out.
        return [passage] if (passage := self.first(stream, count, 0, size)) else []

    def first(self, stream: BinaryIO, count: int, begin: int, end: int) -> Passage:
        """With the start token, which is never alone."""
        enough, whole = count + _UNSETTLED, max(0, end - begin)
        size = int(1.15 * self._bytes_for_a_token * enough) + _LONGEST_CHARACTER
        while True:
            stream.seek(begin)
            data = stream.read(min(size, whole))
            decoder = codecs.getincrementaldecoder("utf-8-sig")()
            ids = self._encode(decoder.decode(data, size >= whole).replace("\r\n", "\n"))
            if size >= whole or len(ids) >= enough:
                break
            size = int(size * min(8, 1.25 * enough / max(1, len(ids))))
        if len(ids) >= enough:
            self._bytes_for_a_token = (self._bytes_for_a_token + len(data) / len(ids)) / 2
        if self._start is None:
            return ids[:count]
        ids = list(itertools.dropwhile(self._start.__eq__, ids))  # A template writes its own.
        return [self._start, *ids][: max(2, count)] if ids else []


def _edge(stream: BinaryIO, offset: int, reach: int) -> int:
    """The next beginning of a line, or else of a word, or else of a character."""
    stream.seek(offset)
    ahead = stream.read(max(_LONGEST_CHARACTER, reach))
    found = (re.search(beginning, ahead) for beginning in _BEGINNINGS)
    return offset + next((each.start() for each in found if each), len(ahead))
