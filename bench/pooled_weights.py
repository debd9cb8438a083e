"""Weights that lie in no file: each tensor is a window of a small pool, chosen by its name."""

import bisect
import http.server
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from loopback import Server

from streamq.containers.dtypes import numpy_dtype

_BF16 = numpy_dtype("BF16")


class _Tensor(NamedTuple):
    start: int
    stop: int
    pool: range  # The bytes of its kind, through which it wraps around.
    shift: int


class PooledWeights:
    """Fills the holes of a BF16 checkpoint. `kind_of` gives the key in `pools` for a name."""

    def __init__(
        self, folder: Path, pools: dict[str, np.ndarray], kind_of: Callable[[str], str]
    ) -> None:
        self.folder, self._pool = folder, folder / "pool"
        places = {}
        with self._pool.open("wb") as stream:
            for kind, values in pools.items():
                start = stream.tell()
                stream.write(values.astype(_BF16).tobytes())
                places[kind] = range(start, stream.tell())
        self._tensors = {
            file: sorted(
                _Tensor(start, stop, places[kind_of(name)], 2 * zlib.crc32(name.encode()))
                for name, start, stop in _contents(file)
            )
            for file in folder.glob("*.safetensors")
        }

    def parts(self, file: Path, run: range) -> Iterator[tuple[Path, int, int]]:
        """The file, offset and size of each part of `run`."""
        tensors, at = self._tensors.get(file), run.start
        if at < (header := min(run.stop, tensors[0].start) if tensors else run.stop):
            yield file, at, header - at
            at = header
        while at < run.stop:
            tensor = tensors[bisect.bisect(tensors, at, key=lambda each: each.start) - 1]
            rest = tensor.pool[(tensor.shift + at - tensor.start) % len(tensor.pool) :]
            size = min(len(rest), tensor.stop - at, run.stop - at)
            yield self._pool, rest.start, size
            at += size

    def write(self, output: Path) -> None:
        """A real checkpoint, with the bytes that the server sends."""
        output.mkdir(parents=True)
        for file in set(self.folder.iterdir()) - {self._pool}:
            with (output / file.name).open("wb") as stream:
                for origin, offset, size in self.parts(file, range(file.stat().st_size)):
                    stream.write(np.fromfile(origin, np.uint8, size, offset=offset))


class PooledServer(Server):
    def __init__(self, weights: PooledWeights) -> None:
        super().__init__(weights.folder)
        self.weights = weights

    def send(self, handler: http.server.BaseHTTPRequestHandler, file: Path, run: range) -> None:
        unsent = len(run)
        try:
            for origin, offset, size in self.weights.parts(file, run):
                super().send(handler, origin, range(offset, offset + size))
                unsent -= size
        finally:
            with self.lock:  # A client may drop a long reply.
                self.sent -= unsent


def _contents(file: Path) -> Iterator[tuple[str, int, int]]:
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        first = stream.tell()
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        yield name, first + start, first + stop
