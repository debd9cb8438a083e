"""Remembers which source files made which output, so that a rerun need not read them all.

A manifest cannot hold this: times and inodes differ between equal jobs. Losing it costs only time.
It lies in the user's cache, with the results of stages that an update would use again.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from streamq.containers.checksums import combined_checksum
from streamq.containers.folder import FileStat
from streamq.containers.limits import JSON_ERRORS
from streamq.containers.local_folder import LocalFolder
from streamq.sizes import GiB

VERSION = 1
_ROOM_FOR_RESULTS = 2 * GiB  # Beyond it, those that were used longest ago go.


class Origin(msgspec.Struct, frozen=True):
    """What a finished output was made from."""

    stamps: dict[str, str] = {}  # Of the source's weight files.
    config: str = ""  # A checksum of those of its keys that may bear on a weight.
    results: dict[str, str] = {}  # By stage, a name for `kept_result`.
    version: int = VERSION


def user_cache() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "streamq")


def _marker(manifest_checksum: str, files: Mapping[str, FileStat]) -> Path:
    stamps = (f"{files[name].stamp};" for name in sorted(files))
    return user_cache() / "sources" / combined_checksum([manifest_checksum, *stamps])


def is_known(manifest_checksum: str, files: Mapping[str, FileStat]) -> bool:
    stamped = all(entry.stamp for entry in files.values())
    return stamped and os.access(_marker(manifest_checksum, files), os.F_OK)


def remember(manifest_checksum: str, files: Mapping[str, FileStat]) -> None:
    marker = _marker(manifest_checksum, files)
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _origin_file(manifest_checksum: str) -> Path:
    return user_cache() / "origins" / f"{combined_checksum([manifest_checksum])}.json"


def origin_of(manifest_checksum: str) -> Origin:
    with suppress(OSError, *JSON_ERRORS):
        origin = msgspec.json.decode(_origin_file(manifest_checksum).read_bytes(), type=Origin)
        if origin.version == VERSION:
            return origin
    return Origin()


def remember_origin(manifest_checksum: str, origin: Origin) -> None:
    with suppress(OSError):
        (file := _origin_file(manifest_checksum)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(msgspec.json.encode(origin))


def kept_result(name: str) -> LocalFolder:
    """It may be missing or damaged, so a stage checks what it reads there."""
    return LocalFolder(user_cache() / "results" / combined_checksum([name]))


def keep_result(name: str, files: Iterable[tuple[str, bytes | bytearray]]) -> None:
    folder = kept_result(name).root
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for file, data in files:
            (folder / file).write_bytes(data)
        os.utime(folder)
        used = 0
        for each in sorted(folder.parent.iterdir(), key=lambda path: -path.stat().st_mtime):
            used += LocalFolder(each).used_bytes()
            if used > _ROOM_FOR_RESULTS and each != folder:
                shutil.rmtree(each)
