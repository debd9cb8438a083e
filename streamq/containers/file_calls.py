"""Reads, writes and syncs, where macOS's system calls differ from Linux's."""

import errno
import fcntl
import os

LARGEST_TRANSFER = 2**30  # Linux moves part of a request of 2 GiB or more; macOS refuses it.
_LOST_WRITES = (errno.EIO, errno.ENOSPC, errno.EDQUOT)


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
        try:
            fcntl.fcntl(descriptor, full_sync)
        except OSError as error:  # Filesystems that lack it refuse in many ways.
            if error.errno in _LOST_WRITES:  # An fsync never asks the drive, so it would pass.
                raise
    os.fsync(descriptor)
