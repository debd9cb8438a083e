"""llama.cpp's two formats of importance matrix: where the numbers lie, and how to write them."""

import math
from collections.abc import Iterable, Mapping
from typing import BinaryIO, NamedTuple

import numpy as np

from streamq.containers.dtypes import Floats
from streamq.containers.folder import Folder, Span
from streamq.containers.ggml_types import TYPE_IDS
from streamq.containers.gguf_file import MAGIC, GgufHeader, lay_out, read_header
from streamq.containers.gguf_values import ValueType, string, strings, u32
from streamq.containers.limits import LONGEST_NAME, MOST_TENSORS, BadFileError, refuse_excess
from streamq.sizes import GiB

LARGEST_FILE = 64 * GiB
LONGEST_ENTRY = 2**26  # One is in memory at a time. 1,024 experts of 8,192 columns have 2**23.


class StoredEntry(NamedTuple):
    """One tensor's float32 sums of squared activations."""

    offset: int
    length: int
    counts: tuple[float, ...] | None  # Tokens seen by each equal part. The legacy format has none.
    calls: int  # The legacy format stores each mean times this.


class Contents(NamedTuple):
    entries: dict[str, StoredEntry]
    datasets: tuple[str, ...]
    chunk_count: int


def read_contents(folder: Folder, file: str, size: int) -> Contents:
    refuse_excess("it", size, LARGEST_FILE, "bytes")
    start = folder.read(Span(file, 0, min(size, 8))).tobytes() if size else b""
    # The GGUF reader also has the words for an empty file and a Git LFS pointer.
    if not start or start.startswith((MAGIC, b"version ")):
        return _gguf_contents(folder, file, read_header(folder, file, size))
    return _LegacyReader(folder, file, size).contents()


def _gguf_contents(folder: Folder, file: str, header: GgufHeader) -> Contents:
    tensors = {tensor.name: tensor for tensor in header.tensors}
    names = {name.rpartition(".")[0] for name in tensors if name.endswith((".in_sum2", ".counts"))}
    if not names:
        raise BadFileError("it is a GGUF file, but not an importance matrix")
    chunk_size = _whole_number(header, "imatrix.chunk_size")
    entries, parts = {}, 0
    for name in sorted(names):
        sums, stored_counts = tensors.get(f"{name}.in_sum2"), tensors.get(f"{name}.counts")
        if sums is None or stored_counts is None:
            raise BadFileError(f"it has only one of {name}.in_sum2 and {name}.counts")
        if {sums.type_id, stored_counts.type_id} != {TYPE_IDS["F32"]}:
            raise BadFileError(f"the entry for {name} is not F32")
        if not sums.size or math.prod(sums.shape[:-1]) != math.prod(stored_counts.shape):
            raise BadFileError(
                f"{name} has sums of shape {list(sums.shape)} "
                f"but counts of shape {list(stored_counts.shape)}"
            )
        parts += math.prod(stored_counts.shape)
        refuse_excess("it", parts, MOST_TENSORS, "tensors and experts")
        refuse_excess(name, sums.size // 4, LONGEST_ENTRY, "values")
        counts = folder.read(Span(file, stored_counts.offset, stored_counts.size)).view("<f4")
        if not np.all(np.isfinite(counts) & (counts >= 0)):
            raise BadFileError(f"{name} has a count that is negative, NaN or infinite")
        calls = max(1, math.ceil(float(counts.max()) / chunk_size)) if chunk_size else 1
        entries[name] = StoredEntry(sums.offset, sums.size // 4, tuple(counts.tolist()), calls)
    datasets = header.metadata.get("imatrix.datasets")
    if datasets is not None and datasets.item_kind != ValueType.STRING:
        raise BadFileError("imatrix.datasets is not a list of strings")
    listed = [name.encode(errors="replace").decode() for name in datasets.value] if datasets else []
    return Contents(entries, tuple(listed), _whole_number(header, "imatrix.chunk_count"))


def _whole_number(header: GgufHeader, key: str) -> int:
    if key not in header.metadata:
        return 0
    if header.metadata[key].kind != ValueType.U32:
        raise BadFileError(f"{key} is not of type U32")
    return int(header.metadata[key].value)


class _LegacyReader:
    def __init__(self, folder: Folder, file: str, size: int) -> None:
        self._folder, self._file, self._size = folder, file, size
        self._at = 0

    def contents(self) -> Contents:
        entries = {}
        for _ in range(self._number(1, MOST_TENSORS)):
            name = self._text(shortest=1)
            if name in entries:
                raise BadFileError(f"{name} appears twice")
            calls, length = self._number(0), self._number(1)
            entries[name] = StoredEntry(self._skip(4 * length), length, None, max(calls, 1))
            refuse_excess(name, length, LONGEST_ENTRY, "values")
        if self._at == self._size:  # The oldest files end here.
            return Contents(entries, (), 0)
        chunk_count, dataset = self._number(0), self._text(shortest=0)
        if self._at != self._size:
            raise BadFileError(f"it is too long: expected {self._at:,} bytes, found {self._size:,}")
        return Contents(entries, (dataset,) if dataset else (), chunk_count)

    def _skip(self, count: int) -> int:
        start, self._at = self._at, self._at + count
        if self._at > self._size:
            raise BadFileError(
                f"it is truncated: expected at least {self._at:,} bytes, found {self._size:,}"
            )
        return start

    def _take(self, count: int) -> bytes:
        span = Span(self._file, self._skip(count), count)
        return self._folder.read(span).tobytes() if count else b""

    def _number(self, least: int, most: int = 2**31 - 1) -> int:
        number = int.from_bytes(self._take(4), "little")
        if not least <= number <= most:
            raise BadFileError(
                f"it is in neither of llama-imatrix's formats, or damaged at byte {self._at - 4:,}"
            )
        return number

    def _text(self, shortest: int) -> str:
        return self._take(self._number(shortest, LONGEST_NAME)).decode(errors="replace")


class MeasuredEntry(NamedTuple):
    name: str
    sums: Floats  # [matrices, columns], of squared activations.
    counts: Floats  # [matrices], of tokens.


def write_imatrix(
    stream: BinaryIO,
    shapes: Mapping[str, tuple[int, int]],
    entries: Iterable[MeasuredEntry],
    dataset: str,
    chunks: tuple[int, int],
) -> None:
    """Holds one entry at a time. `chunks` is the count of sequences, and their length."""
    metadata = {
        "general.type": string("imatrix"),
        "imatrix.datasets": strings([dataset]),
        "imatrix.chunk_count": u32(chunks[0]),
        "imatrix.chunk_size": u32(chunks[1]),
    }
    listed = [
        (f"{name}.{part}", TYPE_IDS["F32"], shape)
        for name, (matrices, columns) in shapes.items()
        for part, shape in (("in_sum2", (matrices, columns)), ("counts", (matrices, 1)))
    ]
    header, tensors, size = lay_out(metadata, listed)
    unwritten = {tensor.name: tensor for tensor in tensors}
    stream.write(header)
    stream.truncate(size)
    for entry in entries:
        for part, values in (("in_sum2", entry.sums), ("counts", entry.counts[:, None])):
            tensor = unwritten.pop(f"{entry.name}.{part}")
            assert tensor.shape == values.shape
            stream.seek(tensor.offset)
            stream.write(values.astype("<f4").tobytes())
    assert not unwritten
