"""A file given as --text: whether it is plain text, JSONL or Parquet, and reading it as such."""

import codecs
import importlib.util
import io
import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from enum import Enum, auto
from functools import cached_property
from typing import BinaryIO

from streamq.containers.locations import Location, is_url, local_path
from streamq.errors import InputError
from streamq.extras import missing_extra
from streamq.forward.texts import jsonl
from streamq.forward.texts.records import Record
from streamq.sizes import MiB, format_size

_FORMATS = "plain text, JSONL or Parquet"
_HEAD = MiB
_MOST_OF_A_PIPE = 32 * MiB  # It cannot be read in parts, and may never end.
_PACKED = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "xz": rb"\xfd7zXZ",
    "bzip2": rb"BZh\d1AY&SY",
    "zip": rb"PK\x03\x04",
}
_LFS_POINTER = b"version https://git-lfs."
_OPENS_JSON = re.compile(rb'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*"\s*,')


class Format(Enum):
    PLAIN = auto()
    JSONL = auto()
    PARQUET = auto()


class TextFile:
    def __init__(self, location: Location) -> None:
        self.name = os.fspath(location)
        if is_url(location) or not os.path.exists(path := local_path(location)):  # noqa: PTH110
            raise InputError(
                f"{self.name}: no such file. Give --text a file on this machine: {_FORMATS}."
            )
        self.path = path
        self.warnings: list[str] = []

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") if self.path.is_file() else io.BytesIO(self._piped) as stream:
                yield stream
        except UnicodeDecodeError:
            raise self._not_text() from None
        except OSError as error:
            cause = error.strerror or error
            raise InputError(f"{self.name}: {cause}. Give --text a file of {_FORMATS}.") from None

    @cached_property
    def size(self) -> int:
        with self.opened() as stream:
            return stream.seek(0, os.SEEK_END)

    @cached_property
    def format(self) -> Format:
        with self.opened() as stream:
            head, suffix = stream.read(_HEAD).removeprefix(codecs.BOM_UTF8), self.path.suffix
        for tool, magic in _PACKED.items():
            if re.match(magic, head):
                raise InputError(f"{self.name} is compressed with {tool}. Unpack it first.")
        if head.startswith(_LFS_POINTER):
            raise InputError(f"{self.name} is a Git LFS pointer, not the text. Run `git lfs pull`.")
        if not head.strip() and self.size <= _HEAD:
            raise self.no_text()
        if suffix.lower() == ".parquet" or head.startswith(b"PAR1\x15"):
            return Format.PARQUET
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:64]:
            raise self._not_text()
        is_json = suffix.lower() in (".jsonl", ".ndjson", ".json") or _OPENS_JSON.match(head)
        return Format.JSONL if is_json else Format.PLAIN

    def records(self) -> Generator[Record, None, None]:
        """Each once: the first, and then the others from all over the file."""
        with self.opened() as stream:
            if self.format is Format.JSONL:
                yield from jsonl.records(stream, self.name)
                return
            if not importlib.util.find_spec("pyarrow"):
                raise missing_extra("quality", f"Reading {self.name} needs pyarrow")
            from streamq.forward.texts import parquet

            yield from parquet.records(stream, self.name)

    def check(self) -> None:
        """Refuses what the file's beginning shows."""
        if self.format is not Format.PLAIN:
            with closing(self.records()) as records:
                if next(records, None) is None:
                    raise self.no_text()

    def no_text(self) -> InputError:
        return InputError(
            f"{self.name} holds no text to speak of. Give a file of a few pages or more."
        )

    def _not_text(self) -> InputError:
        return InputError(f"{self.name} is not UTF-8 text. Give {_FORMATS}, with text in UTF-8.")

    @cached_property
    def _piped(self) -> bytes:
        with self.path.open("rb") as stream:
            data = stream.read(_MOST_OF_A_PIPE)
        if len(data) < _MOST_OF_A_PIPE:
            return data
        self.warnings.append(
            f"{self.name} is a pipe, so only its first {format_size(len(data))} are drawn from."
        )
        return data[: data.rfind(b"\n") + 1 or None]


def distinct_files(locations: Sequence[Location]) -> list[TextFile]:
    files: dict[str, TextFile] = {}
    for file in map(TextFile, locations):
        files.setdefault(os.path.realpath(file.path), file)
    return list(files.values())
