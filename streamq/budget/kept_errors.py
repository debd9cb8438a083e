"""Keeps measured errors in the user's cache. Losing them costs only time."""

import uuid
from contextlib import suppress

import msgspec

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.containers.checksums import checksum
from streamq.containers.limits import JSON_ERRORS
from streamq.engine.known_sources import user_cache
from streamq.importance import coverage
from streamq.planning.settings import Settings
from streamq.version import __version__

VERSION = 1  # Raise it whenever the same weights would measure otherwise.

Table = dict[str, dict[str, float | None]]  # By stack, then by codec.


class _File(msgspec.Struct):
    version: int
    checksum: str
    errors: msgspec.Raw


class KeptErrors:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, method: str) -> None:
        files = sorted((name, e.size, e.stamp) for name, e in checkpoint.weight_files.items())
        key = (
            (VERSION, __version__, coverage.VERSION),
            (checkpoint.source.locate(), files, checkpoint.config),
            (settings.to, settings.family, method, settings.imatrix),
        )
        self._is_stamped = all(stamp for *_, stamp in files)
        self._path = user_cache() / "budgets" / f"{checksum(ascii(key).encode())}.json"

    def read(self) -> Table:
        with suppress(OSError, ValueError, *JSON_ERRORS):
            file = msgspec.json.decode(self._path.read_bytes(), type=_File)
            if (file.version, file.checksum) == (VERSION, checksum(bytes(file.errors))):
                return msgspec.json.decode(file.errors, type=Table)
        return {}

    def write(self, table: Table) -> None:
        if not self._is_stamped:  # Nothing would show that the source has changed.
            return
        errors = msgspec.json.encode(table)
        file = _File(VERSION, checksum(errors), msgspec.Raw(errors))
        partial = self._path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(msgspec.json.encode(file))
            partial.replace(self._path)
        except OSError:
            with suppress(OSError):
                partial.unlink()
