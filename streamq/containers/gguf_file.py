"""Headers of GGUF files. The gguf package takes many seconds to read one, and only from a disk."""

import struct
from collections.abc import Mapping, Sequence

import msgspec

from streamq.containers.dtypes import Shape
from streamq.containers.folder import Folder
from streamq.containers.ggml_types import GGML_TYPES, fills_blocks, tensor_bytes
from streamq.containers.gguf_cursor import Cursor
from streamq.containers.gguf_values import Kind, Value, string, u32
from streamq.containers.limits import MOST_TENSORS, shape_excess
from streamq.containers.safetensors_file import BadFileError, refuse_excess, refuse_lfs_pointer
from streamq.errors import InputError

MAGIC = b"GGUF"
ALIGNMENT = 32
ALIGNMENT_KEY = "general.alignment"
LONGEST_TENSOR_NAME = 63
MOST_DIMENSIONS = 4
MOST_KEYS = 2**16


class TensorInfo(msgspec.Struct, frozen=True, gc=False):
    name: str
    type_id: int
    shape: Shape  # Outermost first, as in numpy. The file lists them the other way round.
    offset: int  # From the start of the file.

    @property
    def size(self) -> int:
        """Without padding."""
        return tensor_bytes(self.type_id, self.shape)


class Header(msgspec.Struct):
    metadata: dict[str, Value]
    tensors: list[TensorInfo]  # In the header's order.
    version: int
    alignment: int
    data_start: int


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


def read_header(folder: Folder, file: str, size: int) -> Header:
    """The header, once every tensor is known to have bytes of its own within the file."""
    cursor = Cursor(folder, file, size)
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
    return Header(metadata, tensors, version, alignment, data_start)


def _aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _version(cursor: Cursor, size: int) -> int:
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
    if given.kind != Kind.U32 or given.value.bit_count() != 1:
        raise BadFileError(f"{ALIGNMENT_KEY} is {given!r:.60}, not a power of two of type U32")
    return int(given.value)


def _tensor(cursor: Cursor) -> tuple[str, int, Shape, int]:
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
