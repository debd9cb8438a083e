"""Draws sequences from all over some files: an equal share from each that has enough."""

import io
import os
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamq.forward.texts.chat import Chat
from streamq.forward.texts.files import Format, TextFile
from streamq.forward.texts.order import spread
from streamq.forward.texts.packing import packed
from streamq.forward.texts.passages import Passage, PassageReader
from streamq.forward.texts.records import Record
from streamq.forward.tokens import Sequences, first_tokens, start_token, whole_sequences, with_start

FROM_START = "STREAMQ_TEXT_FROM_START"  # For comparisons with llama.cpp, which reads a text so.
_SEQUENCES_OF_A_RECORD = 2  # While there are other records to take from.
_BYTES_FOR_A_TOKEN = 6  # Few texts have more.


class Drawn(NamedTuple):
    sequences: Sequences
    is_from_start: bool


def draw(files: Sequence[TextFile], tokenizer: Any, chat: Chat, count: int, context: int) -> Drawn:
    wanted, length = whole_sequences(count, context), min(count, context)
    passages = _Shares(tokenizer, chat, length).of(files, wanted)
    if (length := min(length, sum(map(len, passages)))) < 2:
        raise files[0].no_text()
    rows = packed(passages, length)[: wanted // length]
    is_one_text = len(files) == 1 and files[0].format is Format.PLAIN
    if not is_one_text:  # So that any few sequences are a fair sample too.
        rows = [rows[number] for number in spread(len(rows))]
    tokens, first = with_start(tokenizer, np.array(rows, np.int64)), None
    if is_one_text and (len(passages) == 1 or os.environ.get(FROM_START)):
        with files[0].opened() as stream:
            first = first_tokens(tokenizer, stream, count, context)
        tokens = first if os.environ.get(FROM_START) else tokens
    warnings = [warning for file in files for warning in file.warnings]
    return Drawn(Sequences(tokens, warnings), first is not None and np.array_equal(tokens, first))


class _Shares:
    def __init__(self, tokenizer: Any, chat: Chat, length: int) -> None:
        encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        start, end = start_token(tokenizer), tokenizer.eos_token_id
        self._reader, self._chat, self._length = PassageReader(encode, start, length), chat, length
        self._end: int | None = None if end == start else end

    def of(self, files: Sequence[TextFile], count: int) -> list[Passage]:
        """What a file lacks goes to the others. The smallest go first, so one round mostly does."""
        taken: dict[TextFile, list[Passage]] = {}
        ample = sorted(files, key=lambda file: file.size)
        while ample and _size(*taken.values()) < count:
            left = count - _size(*(own for file, own in taken.items() if file not in ample))
            for place, file in enumerate(turn := list(ample)):
                share = max(2, -(-left // (len(turn) - place)))
                taken[file] = self._of_file(file, share)
                if not (found := _size(taken[file])):
                    raise file.no_text()
                if found < share:
                    ample.remove(file)
                left -= found
        return [passage for file in files for passage in taken[file]]

    def _of_file(self, file: TextFile, count: int) -> list[Passage]:
        if file.format is not Format.PLAIN:
            return self._of_records(file, count)
        with file.opened() as stream:
            return self._reader.spread_over(stream, count)

    def _of_records(self, file: TextFile, count: int) -> list[Passage]:
        """Long records give more only once all records have given some."""
        taken: dict[int, list[Passage]] = {}
        whole: set[int] = set()
        most, left = _SEQUENCES_OF_A_RECORD * self._length, count
        while True:
            with closing(file.records()) as records:
                for number, record in enumerate(records):
                    if number in whole:
                        continue
                    left += _size(taken.get(number, []))
                    taken[number] = self._of_record(record, asked := min(most, left))
                    if (found := _size(taken[number])) < asked:
                        whole.add(number)
                    if (left := left - found) <= 0:
                        break
            if left <= 0 or len(whole) == len(taken):
                return [passage for own in taken.values() for passage in own]
            more = -(-left // (len(taken) - len(whole)) // self._length) * self._length
            most += max(more, most // 2)

    def _of_record(self, record: Record, count: int) -> list[Passage]:
        content = record.content
        text = content if isinstance(content, str) else self._chat.text_of(content, record.where)
        data = text.encode(errors="replace")  # JSON can spell half of a surrogate pair.
        if len(data) > _BYTES_FOR_A_TOKEN * count:
            passages = self._reader.spread_over(io.BytesIO(data), count)
        else:
            passages = [*filter(None, [self._reader.first(io.BytesIO(data), count, 0, len(data))])]
        # As in training, an end token parts a document from the next. A template writes its own.
        has_ended = isinstance(content, str) and 0 < _size(passages) < count
        if has_ended and self._end is not None and passages[-1][-1] != self._end:
            passages[-1].append(self._end)
        return passages


def _size(*groups: list[Passage]) -> int:
    return sum(len(passage) for passages in groups for passage in passages)
