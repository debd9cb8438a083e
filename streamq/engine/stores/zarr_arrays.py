"""A zarr v3 store: an array for each part, a chunk for each piece, and the root written last."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from streamq.codecs import CODECS
from streamq.containers import zarr_store
from streamq.containers.dtypes import Buffer, byte_size
from streamq.containers.folder import Folder
from streamq.containers.zarr_store import METADATA
from streamq.engine.makers import Slot
from streamq.engine.runners.runner import Runner
from streamq.engine.sinks import Chunks, Sink
from streamq.engine.state.job_record import WORK, JobRecord, Owned
from streamq.engine.state.lock import Fence
from streamq.engine.state.manifest import MANIFEST
from streamq.engine.state.receipt import Receipts
from streamq.engine.stores.store import Draft, Store
from streamq.targets.target import WeightFile

VERSION = 1
_FILES = "files"
_DISK_BLOCK = 4096


def header_place(weight_file: str) -> str:
    return f"{_FILES}/{weight_file}.header"


class ZarrArrays(Store):
    kind = "a zarr store"
    has_file_per_part = True

    @cached_property
    def paths(self) -> dict[str, str]:
        names = (part.name for part in self.layout.parts())
        return zarr_store.array_paths(names, reserved=(_FILES, MANIFEST))

    def slots(self, number: int) -> tuple[Slot, ...]:
        index, piece = self.layout.find(number)
        tensor = self.layout.tensors[index]
        position = tensor.grid.position(piece)
        chunks = CODECS[tensor.codec].parts(tensor.dtype, tensor.piece_shape)
        return tuple(
            Slot(
                zarr_store.chunk_key(self.paths[part.name], position),
                offset=0,
                size=span.size,
                padding=byte_size(chunk.dtype, chunk.shape) - span.size,
            )
            for part, span, chunk in zip(tensor.parts, tensor.spans(piece), chunks, strict=True)
        )

    def place_of(self, file: str) -> str:
        return header_place(file) if file in self.weight_files else f"{_FILES}/{file}"

    def _arrays(self) -> Iterator[tuple[str, bytes]]:
        for tensor in self.layout.tensors:
            chunks = CODECS[tensor.codec].parts(tensor.dtype, tensor.piece_shape)
            for part, chunk in zip(tensor.parts, chunks, strict=True):
                metadata = zarr_store.array_metadata(part.name, part.dtype, part.shape, chunk.shape)
                yield self.paths[part.name], metadata

    def own_metadata(self) -> Iterator[tuple[str, bytes]]:
        yield from ((f"{path}/{METADATA}", metadata) for path, metadata in self._arrays())
        attributes = {"streamq_store_version": VERSION, "streamq": self.settings.as_note()}
        yield METADATA, zarr_store.group_metadata(attributes, self._arrays())

    def chunk_sizes(self) -> Iterator[tuple[str, int]]:
        for number in range(self.layout.piece_count):
            yield from ((slot.file, slot.size + slot.padding) for slot in self.slots(number))

    def owned(self) -> Owned:
        files = map(self.place_of, (*self.weight_files, *self.files))
        return Owned((*files, MANIFEST, METADATA), tuple(self.paths.values()))

    def disk_bytes(self, output_bytes: int, on_cluster: bool) -> int:
        total = output_bytes
        for tensor in self.layout.tensors:
            for chunk in CODECS[tensor.codec].parts(tensor.dtype, tensor.piece_shape):
                blocks = -(-byte_size(chunk.dtype, chunk.shape) // _DISK_BLOCK)
                total += (tensor.grid.count * blocks + 2) * _DISK_BLOCK
            total -= tensor.size
        return total

    def draft(self, record: JobRecord, fence: Fence, weights: Sequence[WeightFile]) -> Draft:
        return _ZarrDraft(self, self.folder, record, fence, weights)


@dataclass
class _ZarrDraft(Draft):
    store: ZarrArrays
    folder: Folder
    record: JobRecord
    fence: Fence
    weights: Sequence[WeightFile]

    def prepare(self) -> None:
        if self.record.publishing:  # With its metadata, an array reads a lost chunk as zeros.
            arrays = [f"{path}/{METADATA}" for path in self.store.paths.values()]
            self.folder.remove([METADATA, MANIFEST, *arrays])
            self.folder.sync(arrays)

    def slots(self, number: int) -> tuple[Slot, ...]:
        return self.store.slots(number)

    def sink(self, on_cluster: bool) -> Sink:
        return Chunks(self.fence)

    def finish_weights(self, receipts: Receipts, runner: Runner, files: Collection[str]) -> None:
        self.add_files((file.name, file.header) for file in self.weights)

    def add_files(self, files: Iterable[tuple[str, Buffer]]) -> None:
        for name, data in files:
            self._put((self.store.place_of(name), data))

    def _write(self, file: tuple[str, Buffer]) -> None:
        self.folder.replace(*file, WORK)

    def _put(self, file: tuple[str, Buffer]) -> None:
        self._write(file)
        self.folder.sync([file[0]])

    def publish(self, manifest: Buffer, absent: Collection[str]) -> None:
        # Only now is zarr imported, in the memory that the tasks have left.
        *arrays, root = self.store.own_metadata()
        with ThreadPoolExecutor(8) as pool:
            for start in range(0, len(arrays), 64):
                some = arrays[start : start + 64]
                list(pool.map(self._write, some))
                # One sync for all of them, since on macOS each empties the drive's cache.
                self.folder.sync(name for name, _ in some)
        self._put((MANIFEST, manifest))
        self._put(root)
