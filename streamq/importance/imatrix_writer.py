"""Writes an importance matrix in llama.cpp's GGUF format."""

from collections.abc import Iterable, Mapping
from typing import BinaryIO, NamedTuple

from streamq.containers.dtypes import Floats
from streamq.containers.ggml_types import TYPE_IDS
from streamq.containers.gguf_file import lay_out
from streamq.containers.gguf_values import string, strings, u32


class Entry(NamedTuple):
    name: str
    sums: Floats  # [matrices, columns], of squared activations.
    counts: Floats  # [matrices], of tokens.


def write_imatrix(
    stream: BinaryIO,
    shapes: Mapping[str, tuple[int, int]],
    entries: Iterable[Entry],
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
