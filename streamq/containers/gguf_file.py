"""Headers of GGUF files. The gguf package takes many seconds to read one, and only from a disk."""

import struct
from collections.abc import Mapping, Sequence

import msgspec

from streamq.containers.dtypes import Shape
from streamq.containers.folder import Folder, Span
from streamq.containers.ggml_types import GGML_TYPES, fills_blocks, tensor_bytes
from streamq.containers.gguf_values import FIXED_SIZES, LENGTH, Value, ValueType, string, u32
from streamq.containers.limits import (
    LONGEST_NAME,
    MOST_TENSORS,
    BadFileError,
    refuse_excess,
    refuse_lfs_pointer,
    shape_excess,
)
from streamq.errors import InputError
from streamq.sizes import MiB, format_size

MAGIC = b"GGUF"
ALIGNMENT = 32
ALIGNMENT_KEY = "general.alignment"
LONGEST_TENSOR_NAME = 63
MOST_DIMENSIONS = 4
MOST_KEYS = 2**16
LARGEST_HEADER = 256 * MiB  # The largest vocabularies take about 16 MiB.
MOST_ITEMS = 2**24  # In all arrays together. The largest vocabularies have about 1.3 million.
MOST_ARRAYS = 2**16
DEEPEST_ARRAY = 8
_FIRST_READ = 2**16


class TensorInfo(msgspec.Struct, frozen=True, gc=False):
    name: str
    type_id: int
    shape: Shape  # Outermost first, as in numpy. The file lists them the other way round.
    offset: int  # From the start of the file.

    @property
    def size(self) -> int:
        """Without padding."""
        return tensor_bytes(self.type_id, self.shape)


class GgufHeader(msgspec.Struct):
    metadata: dict[str, Value]
    tensors: list[TensorInfo]  # In the header's order.
    version: int
    alignment: int
    data_start: int


class _Cursor:
    """Walks the fields of a header, whose length is known only once it has all been read."""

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

    def _kind(self, key: str) -> ValueType:
        number = self.number(4, key)
        try:
            return ValueType(number)
        except ValueError:
            raise BadFileError(f"{key} has the unknown value type {number}") from None

    def _skip(self, kind: ValueType, count: int, key: str, depth: int) -> None:
        self._check_room(count * FIXED_SIZES.get(kind, LENGTH.size), key)
        self._items += count
        refuse_excess(f"its metadata up to {key}", self._items, MOST_ITEMS, "values")
        if kind in FIXED_SIZES:
            self._load(count * FIXED_SIZES[kind], key)
            self.at += count * FIXED_SIZES[kind]
            return
        if kind == ValueType.STRING:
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


def lay_out(
    metadata: Mapping[str, Value], tensors: Sequence[tuple[str, int, Shape]]
) -> tuple[bytes, list[TensorInfo], int]:
    """The header of a new file of (name, type id, shape), where each goes, and the file's size.

    Every tensor, the last too, is followed by zeros up to a multiple of 32 bytes.
    """
    if ALIGNMENT_KEY in metadata:  # A source's own would misdescribe this file.
        metadata = {**metadata, ALIGNMENT_KEY: u32(ALIGNMENT)}
    parts = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += string(key).encoded, struct.pack("<I", value.kind), value.encoded
    starts: dict[str, int] = {}
    end = 0
    for name, type_id, shape in tensors:
        fault = "appears twice" if name in starts else _tensor_fault(type_id, shape)
        if len(name.encode()) > LONGEST_TENSOR_NAME:
            fault = f"has a name of over {LONGEST_TENSOR_NAME} bytes"
        if fault:
            raise InputError(
                f"The tensor {name} {fault}, so llama.cpp could not load it from a GGUF file. "
                "Choose another target for this model."
            )
        fields = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, end)
        parts += string(name).encoded, fields
        starts[name] = end
        end = _aligned(end + tensor_bytes(type_id, shape), ALIGNMENT)
    header = b"".join(parts)
    header += bytes(-len(header) % ALIGNMENT)
    placed = [
        TensorInfo(name, type_id, tuple(shape), len(header) + starts[name])
        for name, type_id, shape in tensors
    ]
    return header, placed, len(header) + end


def read_header(folder: Folder, file: str, size: int) -> GgufHeader:
    """The header, once every tensor is known to have bytes of its own within the file."""
    cursor = _Cursor(folder, file, size)
    version = _version(cursor, size)
    tensor_count, key_count = cursor.number(8, "its header"), cursor.number(8, "its header")
    refuse_excess("it", tensor_count, MOST_TENSORS, "tensors")
    refuse_excess("it", key_count, MOST_KEYS, "metadata keys")
    metadata: dict[str, Value] = {}
    for _ in range(key_count):
        key = cursor.name("a metadata key")
        if key in metadata:
            raise BadFileError(f"the metadata key {key} appears twice")
        metadata[key] = cursor.value(key)
    listed = [_tensor(cursor) for _ in range(tensor_count)]
    alignment = _alignment(metadata)
    data_start = _aligned(cursor.at, alignment)
    tensors = [
        TensorInfo(name, type_id, shape, data_start + start)
        for name, type_id, shape, start in listed
    ]
    _check_places(tensors, alignment, size)
    return GgufHeader(metadata, tensors, version, alignment, data_start)


def _aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _version(cursor: _Cursor, size: int) -> int:
    if not size:
        raise BadFileError("it is empty: found 0 bytes")
    start = cursor.peek(min(size, 256), "its header")
    refuse_lfs_pointer(start, size)
    if not MAGIC.startswith(start[:4]):
        raise BadFileError("it is not a GGUF file")
    field = cursor.take(8, "its header")[4:]
    if int.from_bytes(field, "big") in (1, 2, 3):
        raise BadFileError("it is big-endian (convert it with `gguf-convert-endian FILE little`)")
    version = int.from_bytes(field, "little")
    if version not in (2, 3):
        raise BadFileError(f"it is GGUF version {version}, and streamq reads versions 2 and 3")
    return version


def _alignment(metadata: dict[str, Value]) -> int:
    given = metadata.get(ALIGNMENT_KEY)
    if given is None:
        return ALIGNMENT
    if given.kind != ValueType.U32 or given.value.bit_count() != 1:
        raise BadFileError(f"{ALIGNMENT_KEY} is {given!r:.60}, not a power of two of type U32")
    return int(given.value)


def _tensor(cursor: _Cursor) -> tuple[str, int, Shape, int]:
    name = cursor.name("a tensor's name")
    rank = cursor.number(4, name)
    refuse_excess(name, rank, MOST_DIMENSIONS, "dimensions")
    *sizes, type_id, start = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12, name))
    shape = tuple(sizes[::-1])
    if fault := _tensor_fault(type_id, shape):
        raise BadFileError(f"{name} {fault}")
    return name, type_id, shape, start


def _tensor_fault(type_id: int, shape: Shape) -> str | None:
    if type_id not in GGML_TYPES:
        return f"has the ggml type {type_id}, which streamq does not know"
    if fault := shape_excess(shape, MOST_DIMENSIONS):
        return f"has {fault}"
    if not fills_blocks(type_id, shape):
        kind = GGML_TYPES[type_id]
        return f"is {kind.name} {list(shape)}, whose rows are not blocks of {kind.block_length}"
    return None


def _check_places(tensors: list[TensorInfo], alignment: int, size: int) -> None:
    names = set()
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size)):
        if tensor.name in names:
            raise BadFileError(f"the tensor {tensor.name} appears twice")
        names.add(tensor.name)
        where = f"at byte {tensor.offset:,}"
        if tensor.offset < end:
            raise BadFileError(f"{tensor.name} overlaps the tensor before it, {where}")
        if tensor.offset % alignment:
            raise BadFileError(f"{tensor.name} is not aligned to {alignment} bytes, {where}")
        end = tensor.offset + tensor.size
    if end > size:
        raise BadFileError(f"it is truncated: expected {end:,} bytes, found {size:,}")
