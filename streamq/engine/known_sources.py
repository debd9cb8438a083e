"""Remembers which source files made which output, so that a rerun need not read them all.

A manifest cannot hold this: times and inodes differ between equal jobs. Losing it costs only time.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from streamq.containers.checksums import combined_checksum
from streamq.containers.folder import FileStat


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
