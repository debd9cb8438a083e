"""Reads, writes and syncs, where macOS's system calls differ from Linux's."""

import fcntl
import os
from contextlib import suppress

LARGEST_TRANSFER = 2**30  # Linux moves part of a request of 2 GiB or more; macOS refuses it.


def read_some(descriptor: int, view: memoryview, offset: int) -> int:
    """Fills the start of `view`, and returns how much of it. Zero means that the file has ended."""
    view = view[:LARGEST_TRANSFER]
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [view], offset)
    data = os.pread(descriptor, len(view), offset)  # Pythons built for macOS 10 have only this.
    view[: len(data)] = data
    return len(data)


def write_some(descriptor: int, view: memoryview, offset: int) -> int:
    return os.pwrite(descriptor, view[:LARGEST_TRANSFER], offset)


def sync_drive(descriptor: int) -> None:
    """fsync, and on macOS, where that stops at the drive's cache, empty the cache too.

    That is slow, and covers every file on the drive that was synced before, so do it last.
    """
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):  # Some filesystems lack it. A real fault recurs below.
            fcntl.fcntl(descriptor, full_sync)
    os.fsync(descriptor)
