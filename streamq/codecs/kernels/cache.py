"""Keeps compiled kernels on disk, where that is possible."""

import functools
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import msgspec
import xxhash

from streamq.codecs.kernels.machine_code import MachineCode

_HERE = Path(__file__).parent
_DIGEST_BYTES = 16


@functools.cache
def _build_id() -> str:
    """Changes with all that shapes machine code: hosts of different CPUs may share a home."""
    features = ""
    with suppress(RuntimeError):  # LLVM cannot list them on every system.
        features = llvm.get_host_cpu_features().flatten()
    host = llvm.get_process_triple(), llvm.get_host_cpu_name(), features, llvmlite.__version__
    settings = {k: v for k, v in os.environ.items() if k.startswith("NUMBA_")}
    settings.pop("NUMBA_CACHE_DIR", None)
    digest = xxhash.xxh3_64(ascii((host, sorted(settings.items()))).encode())
    for path in sorted(_HERE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _paths(name: str) -> list[Path]:
    file = f"{name}-{_build_id()}.kernel"
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "streamq", file)]
    folders = [_HERE / "__pycache__"]
    with suppress(RuntimeError):  # A container's user may have no home.
        usual = "Library/Caches" if sys.platform == "darwin" else ".cache"
        folders.append(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / usual, "streamq"))
    return [folder / file for folder in folders]


def _digest(path: Path, data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(path.name.encode() + data)


def find(name: str) -> MachineCode | None:
    """A damaged file counts as absent: it could run, and write wrong weights."""
    for path in _paths(name):
        with suppress(OSError):
            stored = path.read_bytes()
            if stored[:_DIGEST_BYTES] == _digest(path, data := stored[_DIGEST_BYTES:]):
                return msgspec.msgpack.decode(data, type=MachineCode)
    return None


def keep(name: str, code: MachineCode) -> None:
    data = msgspec.msgpack.encode(code)
    for path in _paths(name):
        temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                temporary.write_bytes(_digest(path, data) + data)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)
            return
