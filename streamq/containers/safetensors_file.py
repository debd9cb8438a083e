"""Headers of safetensors files. The library can neither write at offsets nor read by ranges."""

import itertools
from collections.abc import Iterable
from typing import Annotated

import msgspec

from streamq.containers.dtypes import ITEM_SIZES, Shape, byte_size
from streamq.containers.folder import Folder, Span
from streamq.containers.limits import (
    JSON_ERRORS,
    LONGEST_NAME,
    MOST_JSON_ITEMS,
    MOST_TENSORS,
    BadFileError,
    refuse_crowded_json,
    refuse_excess,
    refuse_lfs_pointer,
    shape_excess,
)
from streamq.errors import InputError

LARGEST_HEADER = 100_000_000  # The format's own limit.
ITEMS_FOR_EACH_TENSOR = 16

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class StoredTensor(msgspec.Struct, frozen=True, gc=False):
    name: str
    dtype: str
    shape: Shape
    file: str
    offset: int  # From the start of the file.

    @property
    def size(self) -> int:
        return byte_size(self.dtype, self.shape)


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class SafetensorsHeader(msgspec.Struct):
    tensors: list[StoredTensor]
    metadata: dict[str, str]


_decode_entry = msgspec.json.Decoder(_HeaderEntry).decode


def read_header(folder: Folder, file: str, size: int) -> SafetensorsHeader:
    """The header, once it is known to account for every byte of the file."""
    text = _header_text(folder, file, size)
    data_start = 8 + len(text)
    count = text.count(b'"data_offsets"')
    refuse_excess("it", count, MOST_TENSORS, "tensors")
    refuse_crowded_json("its header", text, MOST_JSON_ITEMS + count * ITEMS_FOR_EACH_TENSOR)
    try:
        raw_entries = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(
            raw_entries.pop("__metadata__", b"null"), type=dict[str, str] | None
        )
    except JSON_ERRORS as error:
        raise BadFileError(f"its header cannot be read ({error})") from None

    tensors = [_tensor(name, raw, file, data_start) for name, raw in raw_entries.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.size))
    end = data_start
    for tensor in tensors:
        if tensor.offset != end:
            fault = "overlaps the tensor" if tensor.offset < end else "leaves a gap"
            raise BadFileError(f"{tensor.name} {fault} before it, at byte {tensor.offset:,}")
        end += tensor.size
    if end != size:
        fault = "truncated" if size < end else "too long"
        raise BadFileError(f"it is {fault}: expected {end:,} bytes, found {size:,}")
    return SafetensorsHeader(tensors, metadata or {})


def _header_text(folder: Folder, file: str, size: int) -> bytes:
    if size < 10:
        raise BadFileError(f"it is {'truncated' if size else 'empty'}: found {size} bytes")
    start = folder.read(Span(file, 0, min(size, 256))).tobytes()
    refuse_lfs_pointer(start, size)
    if not start[8:].lstrip().startswith(b"{"):
        raise BadFileError("it is not a safetensors file")
    length = int.from_bytes(start[:8], "little")
    refuse_excess("its header", length, LARGEST_HEADER, "bytes")
    if 8 + length > size:
        raise BadFileError(f"it is truncated: expected over {8 + length:,} bytes, found {size:,}")
    return folder.read(Span(file, 8, length)).tobytes()


def _tensor(name: str, raw: msgspec.Raw, file: str, data_start: int) -> StoredTensor:
    refuse_excess("a tensor's name", len(name), LONGEST_NAME, "characters")
    try:
        entry = _decode_entry(raw)
    except JSON_ERRORS as error:
        raise BadFileError(f"its header entry for {name} is malformed ({error})") from None
    if entry.dtype not in ITEM_SIZES:
        raise BadFileError(f"{name} has the dtype {entry.dtype}, which streamq cannot read")
    if fault := shape_excess(entry.shape):
        raise BadFileError(f"{name} has {fault}")
    begin, end = entry.data_offsets
    expected = byte_size(entry.dtype, entry.shape)
    if expected != end - begin:
        raise BadFileError(
            f"{name} is {entry.dtype} {list(entry.shape)}, which takes {expected:,} bytes, "
            f"but its offsets span {end - begin:,}"
        )
    return StoredTensor(name, entry.dtype, entry.shape, file, data_start + begin)


def lay_out(
    file: str,
    tensors: Iterable[tuple[str, str, Shape]],
    metadata: dict[str, str],
    first: Iterable[tuple[str, str, Shape]] = (),
) -> tuple[bytes, list[StoredTensor]]:
    """The header of a new file of (name, dtype, shape), and where each tensor goes.

    Those of `first` lie straight after the header.
    """
    entries: dict[str, object] = {"__metadata__": metadata}
    starts = []
    end = 0
    # Widest elements first, so that every tensor is aligned with no padding.
    ordered = (sorted(own, key=lambda tensor: -ITEM_SIZES[tensor[1]]) for own in (first, tensors))
    for name, dtype, shape in itertools.chain(*ordered):
        start, end = end, end + byte_size(dtype, shape)
        entries[name] = _HeaderEntry(dtype, shape, (start, end))
        starts.append((name, dtype, shape, start))
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    if len(text) > LARGEST_HEADER:
        raise InputError(f"The header of {file} would be too large. Use a smaller --shard-size.")
    header = len(text).to_bytes(8, "little") + text
    return header, [
        StoredTensor(name, dtype, shape, file, len(header) + start)
        for name, dtype, shape, start in starts
    ]
