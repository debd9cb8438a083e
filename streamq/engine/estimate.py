"""The stage before a search that has no imatrix: it estimates one, and resumes by layer."""

import functools
import shutil
import tempfile
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.dtypes import Floats, widen
from streamq.containers.folder import Folder, Span
from streamq.containers.local_folder import LocalFolder
from streamq.errors import InputError
from streamq.families.arithmetic import probing
from streamq.families.arithmetic.blocks import blocks_of
from streamq.families.arithmetic.layer import ProbedLayer, Threads
from streamq.importance.coverage import MOST_THREADS, slots_of
from streamq.importance.imatrix_names import ImatrixNames
from streamq.importance.layer_files import LayerFile, pack, unpack
from streamq.models.weights import Model

_CACHED_ROWS = 32


class _Entry(NamedTuple):
    first: Span
    checksums: list[str]  # Of each row.


class Estimate:
    """Holds only offsets and checksums, so its files must stay while it is in use."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        self._read = functools.lru_cache(_CACHED_ROWS)(functools.partial(_read_row, folder))

    @property
    def checksum(self) -> str:
        """Of the names and values alone."""
        entries = sorted(self._entries.items())
        return combined_checksum(f"{n}={combined_checksum(e.checksums)};" for n, e in entries)

    def row(self, name: str, matrix: int) -> Floats:
        first, checksums = self._entries[name]
        span = Span(first.file, first.offset + matrix * first.size, first.size)
        return self._read(span, checksums[matrix]).copy()

    def add(self, name: str, file: LayerFile) -> None:
        for entry, table in file.tables.items():
            size = 2 * table.columns
            rows = file.body[table.offset :][: table.matrices * size].reshape(-1, size)
            first = Span(name, file.start + table.offset, size)
            self._entries[entry] = _Entry(first, [checksum(row) for row in rows])


def _read_row(folder: Folder, span: Span, expected: str) -> Floats:
    data = folder.read(span)
    if checksum(data) != expected:
        raise InputError(
            f"{folder.locate(span.file)} has changed since it was written. "
            "Run the same command again, which computes it anew."
        )
    return widen(data, "BF16")


def estimate_importance(
    model: Model,
    folder: Folder | None,
    subfolder: str,
    threads: int,
    on_layer: Callable[[int, int], None],
) -> Estimate:
    """With no folder, the files go in a temporary one that lasts as long as the result."""
    if folder is None:
        folder = LocalFolder(tempfile.mkdtemp(prefix="streamq-estimate-"))
        weakref.finalize(folder, shutil.rmtree, folder.root, ignore_errors=True)
    count = max(1, min(threads, MOST_THREADS))
    pool = ThreadPoolExecutor(count, thread_name_prefix="streamq")
    try:
        with np.errstate(all="ignore"):
            return _estimate(model, folder, subfolder, Threads(pool, count), on_layer)
    finally:
        pool.shutdown(wait=True, cancel_futures=True)


def _estimate(
    model: Model,
    folder: Folder,
    subfolder: str,
    threads: Threads,
    on_layer: Callable[[int, int], None],
) -> Estimate:
    estimate, blocks = Estimate(folder), blocks_of(model)
    if not blocks:
        return estimate
    layers = {n: ProbedLayer(model.checkpoint.source.folder, b, threads) for n, b in blocks.items()}
    source, total = _source_identity(model), len(layers)
    names = ImatrixNames(model)
    on_layer(0, total)
    state = probing.enter(layers[None])
    for done, number in enumerate([*range(total - 1), None], 1):
        layer = layers.pop(number)
        name = f"{subfolder}/{'head' if number is None else number}.bin".removeprefix("/")
        origin = combined_checksum([source, name, *(checksum(v.tobytes()) for v in state.values())])
        stored = folder.read_whole(name)
        if not (file := unpack(stored, origin) if stored else None):
            state = (probing.leave if number is None else probing.cross)(layer, state)
            data = pack(origin, slots_of(layer.block, names), layer.importance, state)
            if stored is not None:
                folder.remove([name])
            folder.create(name, data)
            file = unpack(data, origin)
            assert file
            del data
        folder.sync([name])
        estimate.add(name, file)
        state = file.state
        del file, stored
        on_layer(done, total)
    return estimate


def _source_identity(model: Model) -> str:
    """Two fine-tunes have the same headers, so a file that was touched starts the pass afresh."""
    files = sorted((name, e.size, e.stamp) for name, e in model.checkpoint.weight_files.items())
    return checksum(ascii((files, model.checkpoint.config)).encode())
