"""A zarr store, read as the runtime's files that `export` would make of it."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from streamq.containers.dtypes import Buffer, Bytes
from streamq.containers.folder import FileStat, Folder, Span
from streamq.engine.stores.finished import Finished


class StoreView(Folder):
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
