"""Sources and outputs as decoded dask arrays, with a chunk for each piece."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.cuts import Cut
from streamq.codecs import CODECS
from streamq.codecs.copy import COPY
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import QUANTIZABLE, Bytes, numpy_dtype
from streamq.containers.folder import Folder, Span
from streamq.engine.makers import damaged
from streamq.engine.stores.finished import Finished
from streamq.errors import explained_os_errors
from streamq.planning.layout import OutputTensor
from streamq.planning.pieces import choose_piece_shape

if TYPE_CHECKING:
    from dask.array import Array


_Read = Callable[[], NDArray[Any]]


def _copies(folder: Folder, spans: Sequence[Span]) -> list[Bytes]:
    """Copied, so that no result keeps a file mapped."""
    with explained_os_errors(folder.locate()):
        return [folder.read(span).copy() for span in spans]


def _read_output(
    folder: Folder, tensor: OutputTensor, spans: Sequence[Span], checksums: tuple[str, ...]
) -> NDArray[Any]:
    parts = _copies(folder, spans)
    if tuple(map(checksum, parts)) != checksums:
        raise damaged(folder, tensor.name)
    return (
        CODECS[tensor.codec]
        .for_matrix(tensor.columns, tensor.global_scale)
        .decode(parts, tensor.dtype)
    )


def _read_source(folder: Folder, cut: Cut) -> NDArray[Any]:
    return COPY.decode([cut.values(_copies(folder, cut.spans()))], cut.stored.dtype)


def _reshaped(read: _Read, shape: tuple[int, ...]) -> NDArray[Any]:
    return read().reshape(shape)


def _array(tensor: OutputTensor, reader: Callable[[int], _Read]) -> "Array":
    import dask.array
    from dask.array.core import normalize_chunks

    dtype = np.dtype(np.float32) if tensor.dtype in QUANTIZABLE else numpy_dtype(tensor.dtype)
    if not tensor.grid.count:
        empty: Array = dask.array.zeros(tensor.shape, dtype=dtype, chunks=-1)
        return empty
    chunks = normalize_chunks(tensor.piece_shape, tensor.shape)
    name = f"streamq-{uuid.uuid4().hex}"
    graph = {}
    for piece in range(tensor.grid.count):
        position = tensor.grid.position(piece)
        shape = tuple(sizes[place] for sizes, place in zip(chunks, position, strict=True))
        graph[name, *position] = (partial(_reshaped, reader(piece), shape),)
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
        tensor, numbers = store.layout.tensors[indices[name]], store.layout.numbers(indices[name])

        def reader(piece: int) -> _Read:
            slots, checksums = store.slots(numbers[piece]), finished.checksums(numbers[piece])
            return partial(_read_output, store.folder, tensor, slots, checksums)

        return _array(tensor, reader)

    return _Arrays(indices, build)


def source_arrays(checkpoint: Checkpoint) -> Mapping[str, "Array"]:
    def build(name: str) -> "Array":
        stored = checkpoint.tensors[name]
        stacked = len(stored.shape) == 3  # Fused experts: one must be readable alone.
        piece_shape = (1,) * stacked + choose_piece_shape(stored.shape[stacked:], 1)
        tensor = OutputTensor(name, COPY.name, stored.dtype, stored.shape, piece_shape, (stored,))

        def reader(piece: int) -> _Read:
            run = tensor.grid.elements(piece)
            return partial(
                _read_source, checkpoint.source.folder, Cut(stored, run.start, (len(run),))
            )

        return _array(tensor, reader)

    return _Arrays(checkpoint.tensors, build)
