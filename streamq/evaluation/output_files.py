"""Reads the headers of an output, wherever it lies and whichever tool wrote it."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from msgspec.structs import replace as changed

from streamq.checkpoints.checkpoint import Checkpoint, read_as_stored
from streamq.checkpoints.gguf import refuse_undecodable
from streamq.checkpoints.packings.detection import is_mlx_block, quantization_block, unpack_tensors
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.checkpoints.side_files import CONFIG
from streamq.checkpoints.source import Source, find_source
from streamq.containers.dtypes import Buffer, Bytes
from streamq.containers.folder import FileStat, Folder, Span
from streamq.containers.gguf_output import GgufOutput, is_gguf_name
from streamq.containers.locations import Location, is_url, output_at
from streamq.containers.zarr_store import METADATA
from streamq.engine.state.job_record import RECORD
from streamq.engine.state.manifest import MANIFEST
from streamq.engine.stores.finished import Finished, open_finished
from streamq.errors import InputError


class StoreView(Folder):
    """A zarr store, read as the runtime's files that `export` would make of it."""

    def __init__(self, finished: Finished) -> None:
        self.store = store = finished.store
        self.sizes = {file.name: file.size for file in finished.manifest.files}
        # For each file, where a run of its bytes starts, and where the store keeps that run.
        self.runs: dict[str, list[tuple[int, Span]]] = defaultdict(list)
        for file in finished.manifest.files:
            kept = Span(store.place_of(file.name), 0, finished.stored_size(file))
            self.runs[file.name].append((0, kept))
        for number in range(store.layout.piece_count):
            tensor, piece = store.layout.find(number)
            spans = store.layout.tensors[tensor].spans(piece)
            for span, slot in zip(spans, store.slots(number), strict=True):
                self.runs[span.file].append((span.offset, slot))
        for runs in self.runs.values():
            runs.sort(key=lambda run: run[0])

    def locate(self, name: str = "") -> str:
        return self.store.folder.locate(name and self.store.place_of(name))

    def stat(self, name: str) -> FileStat | None:
        return FileStat(self.sizes[name]) if name in self.sizes else None

    def read(self, span: Span) -> Bytes:
        stop = span.offset + span.size
        if stop > self.sizes.get(span.file, -1):
            raise self.missing(span)
        runs, data = self.runs[span.file], np.zeros(span.size, np.uint8)  # Padding is zeros.
        first, last = (bisect.bisect(runs, at, key=lambda r: r[0]) for at in (span.offset, stop))
        for offset, kept in runs[first - 1 : last]:
            begin, end = max(offset, span.offset), min(offset + kept.size, stop)
            if begin < end:
                own = Span(kept.file, kept.offset + begin - offset, end - begin)
                data[begin - span.offset : end - span.offset] = self.store.folder.read(own)
        return data

    def list(self, subfolder: str = "") -> dict[str, FileStat]:
        return {
            name.rpartition("/")[2]: FileStat(size)
            for name, size in self.sizes.items()
            if name.rpartition("/")[0] == subfolder
        }

    def create(self, name: str, data: Buffer) -> bool:
        raise self._read_only()

    def replace(self, name: str, data: Buffer, scratch: str) -> None:
        raise self._read_only()

    def remove(self, names: Iterable[str]) -> None:
        raise self._read_only()

    def remove_tree(self, subfolder: str) -> None:
        raise self._read_only()

    def remove_if_empty(self, subfolder: str) -> None:
        raise self._read_only()

    def sync(self, names: Iterable[str]) -> None:
        raise self._read_only()

    def _read_only(self) -> TypeError:
        return TypeError(f"{self.locate()} is opened only for reading")


def read_output(location: Location) -> Checkpoint:
    """Quantized tensors appear as F32 ones, and the config keeps its quantization block."""
    source = _find(location)
    stored = read_as_stored(source)
    if stored.gguf_metadata:
        refuse_undecodable(source, stored.tensors.values())
        return stored
    if stored.config is None:
        raise InputError(
            f"{source.locate()} has no {CONFIG}, which says how its weights are stored. Give a "
            "folder that a runtime could load, or a GGUF file."
        )
    block = quantization_block(stored.config)
    tensors, unneeded = unpack_tensors(stored.tensors, block, source.locate(), as_source=False)
    exact = {
        name: changed(tensor, dtype="F32") if isinstance(tensor, PackedTensor) else tensor
        for name, tensor in tensors.items()
    }
    is_mlx = stored.is_mlx or is_mlx_block(block)
    return replace(stored, tensors=exact, is_mlx=is_mlx, unneeded=tuple(unneeded))


def _find(location: Location) -> Source:
    if is_url(location) and not str(location).lower().rstrip("/").endswith(".zarr"):
        return find_source(location)
    folder = output_at(location)
    if folder.stat(RECORD) or (folder.stat(METADATA) and folder.stat(MANIFEST)):
        finished = open_finished(folder)  # It refuses an unfinished one.
        if finished.store.has_file_per_part:
            return Source(StoreView(finished))
    if isinstance(folder, GgufOutput):
        # A split output goes by the name that it was asked for, which none of its parts has.
        parts = [folder.path(name) for name in folder.list() if is_gguf_name(name)]
        if parts and not folder.root.joinpath(str(location).rpartition("/")[2]).exists():
            return find_source(parts[0])
    return find_source(location)
