"""Walks the fields of a GGUF header, whose length is known only once it has all been read."""

from streamq.containers.folder import Folder, Span
from streamq.containers.gguf_values import FIXED_SIZES, LENGTH, Kind, Value
from streamq.containers.limits import LONGEST_NAME
from streamq.containers.safetensors_file import BadFileError, refuse_excess
from streamq.sizes import MiB, format_size

LARGEST_HEADER = 256 * MiB  # The largest vocabularies take about 16 MiB.
MOST_ITEMS = 2**24  # In all arrays together. The largest vocabularies have about 1.3 million.
MOST_ARRAYS = 2**16
DEEPEST_ARRAY = 8
_FIRST_READ = 2**16


class Cursor:
    def __init__(self, folder: Folder, file: str, size: int) -> None:
        self._folder, self._file, self._size = folder, file, size
        self._data = bytearray()
        self._items = self._arrays = 0
        self.at = 0

    def _check_room(self, count: int, what: str) -> None:
        """Refuse a claim on `count` more bytes before spending time or memory on it."""
        end = self.at + count
        if end > LARGEST_HEADER:
            raise BadFileError(
                f"its header is damaged: {what} would take it past {format_size(LARGEST_HEADER)}"
            )
        if end > self._size:
            raise BadFileError(
                f"it is truncated in {what}: expected at least {end:,} bytes, found {self._size:,}"
            )

    def peek(self, count: int, what: str) -> bytes:
        self._load(count, what)
        return bytes(self._data[self.at : self.at + count])

    def take(self, count: int, what: str) -> bytes:
        data = self.peek(count, what)
        self.at += count
        return data

    def number(self, width: int, what: str) -> int:
        return int.from_bytes(self.take(width, what), "little")

    def name(self, what: str) -> str:
        length = self.number(8, what)
        refuse_excess(what, length, LONGEST_NAME, "bytes")
        try:
            return self.take(length, what).decode()
        except UnicodeDecodeError:
            raise BadFileError(f"its header is damaged: {what} is not UTF-8") from None

    def value(self, key: str) -> Value:
        kind = self._kind(key)
        start = self.at
        self._skip(kind, 1, key, depth=0)
        return Value(kind, bytes(self._data[start : self.at]))

    def _load(self, count: int, what: str) -> None:
        held = len(self._data)
        if self.at + count > held:
            self._check_room(count, what)
            # Growing fourfold keeps the requests to a server few.
            end = min(max(self.at + count, 4 * held, _FIRST_READ), self._size, LARGEST_HEADER)
            self._data += self._folder.read(Span(self._file, held, end - held)).data

    def _kind(self, key: str) -> Kind:
        number = self.number(4, key)
        try:
            return Kind(number)
        except ValueError:
            raise BadFileError(f"{key} has the unknown value type {number}") from None

    def _skip(self, kind: Kind, count: int, key: str, depth: int) -> None:
        self._check_room(count * FIXED_SIZES.get(kind, LENGTH.size), key)
        self._items += count
        refuse_excess(f"its metadata up to {key}", self._items, MOST_ITEMS, "values")
        if kind in FIXED_SIZES:
            self._load(count * FIXED_SIZES[kind], key)
            self.at += count * FIXED_SIZES[kind]
            return
        if kind == Kind.STRING:
            self._skip_strings(count, key)
            return
        if depth == DEEPEST_ARRAY:
            raise BadFileError(f"{key} nests arrays more than {DEEPEST_ARRAY} deep")
        self._arrays += count
        refuse_excess(f"its metadata up to {key}", self._arrays, MOST_ARRAYS, "arrays")
        for _ in range(count):
            self._skip(self._kind(key), self.number(8, key), key, depth + 1)

    def _skip_strings(self, count: int, key: str) -> None:
        """The hot loop: a vocabulary and its merges are most of a million strings."""
        data, at, length_at = self._data, self.at, LENGTH.unpack_from
        last = len(data) - 8
        for _ in range(count):
            if at > last:
                self._load(at + 8 - self.at, key)
                last = len(data) - 8
            at += 8 + length_at(data, at)[0]
        self._load(at - self.at, key)
        self.at = at
