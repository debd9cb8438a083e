"""The records of a JSONL file, found by seeking, so that its size does not matter."""

import codecs
import json
import os
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from streamq.errors import InputError
from streamq.forward.texts.order import spread
from streamq.forward.texts.records import Conversation, Record, ShapeError, parse_record
from streamq.sizes import MiB, format_size

_SAMPLES, _SAMPLE_BYTES = 16, 65536
_LONGEST_LINE = 32 * MiB


def records(stream: BinaryIO, name: str) -> Iterator[Record]:
    is_first = True
    for offset, line in _lines(stream):
        if not (line := line.removeprefix(codecs.BOM_UTF8)).strip():
            continue
        where = partial(_place, stream, name, offset)
        try:
            content = _parsed(line)
        except ShapeError as error:
            if is_first and _opens_a_document(line):
                raise _one_document(name, line) from None
            raise InputError(f"{where()}: {error}") from None
        is_first = False
        if content:
            yield Record(content, where)


def _lines(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """By blocks of about one line. A block owns the lines that begin in it."""
    size = stream.seek(0, os.SEEK_END)
    block = _usual_line(stream, size)
    for number in spread(-(-size // block)):
        begin = number * block
        stream.seek(max(0, begin - 1))
        offset = begin and begin - 1 + len(stream.readline(block + 1))
        while offset < min(begin + block, size):
            stream.seek(offset)
            if not (line := stream.readline(_LONGEST_LINE + 1)):
                break
            yield offset, line
            offset += len(line)


def _usual_line(stream: BinaryIO, size: int) -> int:
    read = lines = 1
    for sample in range(_SAMPLES):
        stream.seek(size * sample // _SAMPLES)
        data = stream.read(_SAMPLE_BYTES)
        read, lines = read + len(data), lines + data.count(b"\n")
    return -(-read // lines)


def _parsed(line: bytes) -> str | Conversation | None:
    if len(line) > _LONGEST_LINE:
        raise ShapeError(f"it is longer than {format_size(_LONGEST_LINE)}. Split the record.")
    try:
        return parse_record(json.loads(line.decode(), strict=False))
    except UnicodeDecodeError:
        raise ShapeError("it is not UTF-8 text. Convert the file to UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", str(error)).removesuffix(" at")
        raise ShapeError(
            f"it is not JSON ({cause}). Mend or delete the line. A plain text needs a name that "
            "ends in .txt, and must not open with a JSON object."
        ) from None


def _opens_a_document(line: bytes) -> bool:
    """Of a first line that is no record."""
    return line.lstrip().startswith(b"[") or line.strip() == b"{"


def _one_document(name: str, line: bytes) -> InputError:
    kind, path = ("a JSON array", ".[]") if b"[" in line else ("JSON over several lines", ".")
    return InputError(
        f"{name} holds {kind}, and streamq reads JSONL: on each line, one object or one list of "
        f"messages. Convert it with: jq -c '{path}' FILE > FILE.jsonl"
    )


def _place(stream: BinaryIO, name: str, offset: int) -> str:
    """Lines are counted only for a message."""
    stream.seek(0)
    parts = (stream.read(min(MiB, offset - done)) for done in range(0, offset, MiB))
    number = 1 + sum(part.count(b"\n") for part in parts)
    return f"{name}, line {number:,}"
