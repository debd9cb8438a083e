"""Sources and outputs as decoded dask arrays, with a chunk for each piece."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamq.codecs import CODECS
from streamq.codecs.copy import COPY
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import QUANTIZABLE, numpy_dtype
from streamq.containers.folder import Folder, Span
from streamq.engine.makers import damaged
from streamq.engine.stores.finished import Finished
from streamq.errors import explained_os_errors
from streamq.models.checkpoint import Checkpoint
from streamq.planning.layout import OutputTensor
from streamq.planning.pieces import choose_piece_shape

if TYPE_CHECKING:
    from dask.array import Array


@dataclass(frozen=True)
class _ReadPiece:
    folder: Folder
    name: str
    codec: str
    dtype: str
    spans: Sequence[Span]
    checksums: tuple[str, ...] | None
    shape: tuple[int, ...]

    def __call__(self) -> NDArray[Any]:
        with explained_os_errors(self.folder.locate()):
            # Copied, so that no result keeps a file mapped.
            parts = [self.folder.read(span).copy() for span in self.spans]
        if self.checksums and tuple(map(checksum, parts)) != self.checksums:
            raise damaged(self.folder, self.name)
        return CODECS[self.codec].decode(parts, self.dtype).reshape(self.shape)


_Locate = Callable[[int], tuple[Sequence[Span], tuple[str, ...] | None]]


def _array(folder: Folder, tensor: OutputTensor, locate: _Locate) -> "Array":
    import dask.array
    from dask.array.core import normalize_chunks

    dtype = np.dtype(np.float32) if tensor.dtype in QUANTIZABLE else numpy_dtype(tensor.dtype)
    if not tensor.grid.count:
        empty: Array = dask.array.zeros(tensor.shape, dtype=dtype)
        return empty
    chunks = normalize_chunks(tensor.piece_shape, tensor.shape)
    name = f"streamq-{uuid.uuid4().hex}"
    graph = {}
    for piece in range(tensor.grid.count):
        position = tensor.grid.position(piece)
        shape = tuple(sizes[place] for sizes, place in zip(chunks, position, strict=True))
        read = _ReadPiece(folder, tensor.name, tensor.codec, tensor.dtype, *locate(piece), shape)
        graph[name, *position] = (read,)
    return dask.array.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


class _Arrays(Mapping[str, "Array"]):
    """Builds an array's graph only when it is asked for."""

    def __init__(self, names: Mapping[str, object], build: Callable[[str], "Array"]) -> None:
        self._names, self._build = names, build

    def __getitem__(self, name: str) -> "Array":
        return self._build(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def output_arrays(finished: Finished) -> Mapping[str, "Array"]:
    store = finished.store
    indices = {tensor.name: index for index, tensor in enumerate(store.layout.tensors)}

    def build(name: str) -> "Array":
        numbers = store.layout.numbers(indices[name])
        return _array(
            store.folder,
            store.layout.tensors[indices[name]],
            lambda piece: (store.slots(numbers[piece]), finished.checksums(numbers[piece])),
        )

    return _Arrays(indices, build)


def source_arrays(checkpoint: Checkpoint) -> Mapping[str, "Array"]:
    def build(name: str) -> "Array":
        stored = checkpoint.tensors[name]
        stacked = len(stored.shape) == 3  # Fused experts: one must be readable alone.
        piece_shape = (1,) * stacked + choose_piece_shape(stored.shape[stacked:], 1)
        tensor = OutputTensor(name, COPY.name, stored.dtype, stored.shape, piece_shape, (stored,))
        return _array(checkpoint.source.folder, tensor, lambda piece: (tensor.spans(piece), None))

    return _Arrays(checkpoint.tensors, build)
