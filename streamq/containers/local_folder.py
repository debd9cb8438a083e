"""A directory: mapped reads, positioned writes, and syncs."""

import ctypes
import errno
import fcntl
import functools
import itertools
import mmap
import os
import shutil
import stat
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from streamq.containers.dtypes import Buffer, Bytes
from streamq.containers.folder import FileStat, Folder, Span

# A mapped read kills the process when one of these drops out; a plain read only fails.
_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "fuse", "macfuse", "lustre", "gpfs", "ceph", "9p")
_SMALLEST_MAP = 2**16
_SYNCS_AT_ONCE = 16
_POPULATE_READ = 22  # Linux 5.14 has this advice.
LARGEST_TRANSFER = 2**30  # Linux moves part of a request of 2 GiB or more; macOS refuses it.
_LOST_WRITES = (errno.EIO, errno.ENOSPC, errno.EDQUOT)


class LocalFolder(Folder):
    is_local = True

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).absolute()

    def path(self, name: str) -> Path:
        return self.root / name

    def locate(self, name: str = "") -> str:
        return f"{self.root}/{name}" if name else str(self.root)

    def stat(self, name: str) -> FileStat | None:
        try:
            found = self.path(name).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        # A copy can keep the size and the time, but not the inode and its change time.
        stamp = f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}:{found.st_ino}"
        return FileStat(found.st_size, stamp, str(int(found.st_mtime)), stat.S_ISDIR(found.st_mode))

    def list(self, subfolder: str = "") -> dict[str, FileStat]:
        try:
            paths = sorted(self.path(subfolder).iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        # A dangling link is listed, as an empty file.
        return {
            path.name: self.stat(str(Path(subfolder, path.name))) or FileStat(0) for path in paths
        }

    def read(self, span: Span) -> Bytes:
        try:
            with self.opened(span.file, os.O_RDONLY) as descriptor:
                found = os.fstat(descriptor)
                if found.st_size < span.offset + span.size:
                    raise self.missing(span)
                if span.size >= _SMALLEST_MAP and self._can_map(span.file, found.st_dev):
                    return _map(descriptor, span)
                return self._copy(descriptor, span)
        except (FileNotFoundError, NotADirectoryError):
            raise self.missing(span) from None

    def read_ahead(self, spans: Iterable[Span]) -> None:
        """Sending them nowhere copies nothing. Advice would fill the cache with small pages."""
        if sys.platform != "linux":
            return
        with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
            for span in spans:
                with self.opened(span.file, os.O_RDONLY) as descriptor:
                    os.sendfile(nowhere.fileno(), descriptor, span.offset, span.size)

    def _can_map(self, name: str, device: int) -> bool:
        if plain_reads():
            return False
        if device not in _mappable_devices:
            kind = _filesystem_of(self.path(name).resolve())
            _mappable_devices[device] = not kind.startswith(_NETWORK_FILESYSTEMS)
        return _mappable_devices[device]

    def _copy(self, descriptor: int, span: Span) -> Bytes:
        data = np.empty(span.size, np.uint8)
        done = 0
        while done < span.size:
            count = read_some(descriptor, data.data[done:], span.offset + done)
            if not count:
                raise self.missing(span)
            done += count
        return data

    @contextmanager
    def opened(self, name: str, flags: int) -> Iterator[int]:
        descriptor = os.open(self.locate(name), flags, 0o666)  # A Path takes longer than the call.
        try:
            yield descriptor
        except OSError as error:
            error.filename = error.filename or self.locate(name)
            raise
        finally:
            os.close(descriptor)

    def write_at(self, name: str, offset: int, data: Buffer) -> None:
        """Write into a file that exists."""
        with self.opened(name, os.O_WRONLY) as descriptor:
            write_fully(descriptor, offset, data)

    def resize(self, name: str, size: int) -> None:
        with self.opened(name, os.O_WRONLY | os.O_CREAT) as descriptor:
            os.ftruncate(descriptor, size)

    def make_folder(self, subfolder: str) -> None:
        self.path(subfolder).mkdir(parents=True, exist_ok=True)

    def _make_parents(self, name: str) -> None:
        """Never the root: a late task must not bring back an output that was moved or deleted."""
        for parent in reversed(Path(name).parents[:-1]):
            self.path(str(parent)).mkdir(exist_ok=True)

    def create(self, name: str, data: Buffer) -> bool:
        self._make_parents(name)
        try:
            with self.opened(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                write_fully(descriptor, 0, data)
        except FileExistsError:
            return False
        return True

    def replace(self, name: str, data: Buffer, scratch: str) -> None:
        temporary = f"{scratch}/{uuid.uuid4().hex}.tmp"
        try:
            with self.opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                write_fully(descriptor, 0, data)
                os.fsync(descriptor)
        except OSError:
            self.remove([temporary])
            raise
        self.move(temporary, name)

    def move(self, name: str, new_name: str) -> None:
        self._make_parents(new_name)
        self.path(name).replace(self.path(new_name))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self.path(name).unlink(missing_ok=True)

    def remove_tree(self, subfolder: str) -> None:
        # A task that outlived its driver may add a file meanwhile, so go round again.
        for _ in range(3):
            shutil.rmtree(self.path(subfolder), ignore_errors=True)

    def remove_if_empty(self, subfolder: str) -> None:
        with suppress(OSError):
            self.path(subfolder).rmdir()

    def sync(self, names: Iterable[str]) -> None:
        names, folders = [*names], set()
        for name in names:
            while name := name.rpartition("/")[0]:
                folders.add(name)
        _side_by_side(self._sync_one, names)
        _side_by_side(self._sync_folder, sorted(folders, reverse=True))
        self._sync_folder("")

    def _sync_folder(self, name: str) -> None:
        try:
            self._sync_one(name)
        except OSError as error:  # Some network filesystems have no sync for directories.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise

    def _sync_one(self, name: str) -> None:
        with suppress(FileNotFoundError), self.opened(name, os.O_RDONLY) as descriptor:
            (os.fsync if name else sync_drive)(descriptor)  # The root comes last.

    def evict(self, spans: Iterable[Span]) -> None:
        """Drop these synced bytes from the page cache.

        An output then reuses a few pages, which costs a third of the CPU that fresh ones do, and
        pushes nothing else out. A page that a span only touches stays, since a neighbour's write
        would have to read it back.
        """
        if not hasattr(os, "posix_fadvise"):
            return
        large = sorted(span for span in spans if span.size >= _SMALLEST_MAP)
        for name, own in itertools.groupby(large, lambda span: span.file):
            with suppress(OSError), self.opened(name, os.O_RDONLY) as descriptor:
                for span in own:
                    os.posix_fadvise(descriptor, span.offset, span.size, os.POSIX_FADV_DONTNEED)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._existing()).free

    def device(self) -> int:
        return self._existing().stat().st_dev

    def _existing(self) -> Path:
        return next(path for path in (self.root, *self.root.parents) if path.exists())

    def used_bytes(self) -> int:
        """Blocks in use, which for a file with holes are fewer than its size."""
        tops, total = [self.path(name) for name in self.list()], 0
        inner = (Path(at, name) for top in tops for at, _, names in os.walk(top) for name in names)
        for path in itertools.chain(tops, inner):
            with suppress(FileNotFoundError):
                total += path.lstat().st_blocks * 512
        return total


def _side_by_side(sync: Callable[[str], None], names: Sequence[str]) -> None:
    """Syncs that wait together share one flush of the disk."""
    ended = threading.Event()

    def sync_share(first: int, step: int = _SYNCS_AT_ONCE) -> None:
        for name in names[first::step]:
            if not ended.is_set():
                sync(name)

    if len(names) < _SYNCS_AT_ONCE:
        sync_share(0, 1)
        return
    with ThreadPoolExecutor(_SYNCS_AT_ONCE, thread_name_prefix="streamq") as pool:
        try:
            list(pool.map(sync_share, range(_SYNCS_AT_ONCE)))
        finally:
            ended.set()  # Or Ctrl-C would wait for every file.


def write_fully(descriptor: int, offset: int, data: Buffer) -> None:
    view = memoryview(data)  # type: ignore[arg-type]
    while view.nbytes:
        count = write_some(descriptor, view, offset)
        view, offset = view[count:], offset + count


def plain_reads() -> bool:
    """Whether the user has ruled out mapping files."""
    return os.environ.get("STREAMQ_PLAIN_READS") == "1"


def _map(descriptor: int, span: Span) -> Bytes:
    """Mapped pages count as RSS, so map only the span. It is unmapped with its last view."""
    skip = span.offset % mmap.ALLOCATIONGRANULARITY
    flags, populate = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0), _populating()
    flags = mmap.MAP_SHARED if populate else flags
    window = mmap.mmap(
        descriptor, skip + span.size, flags, mmap.PROT_READ, offset=span.offset - skip
    )
    data = np.frombuffer(window, np.uint8)
    if populate:
        populate(data.ctypes.data, data.size, _POPULATE_READ)
    return data[skip:]


@functools.cache
def _populating() -> Callable[[int, int, int], int] | None:
    """Python 3.11's mmap holds the GIL while it reads the pages, and ctypes does not."""
    if sys.platform != "linux" or sys.version_info >= (3, 12):
        return None
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return advise if advise(0, 0, _POPULATE_READ) == 0 else None


_mappable_devices: dict[int, bool] = {}


@functools.cache
def _mounts() -> dict[str, str]:
    return {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}


def _filesystem_of(path: Path) -> str:
    return next((_mounts()[str(above)] for above in path.parents if str(above) in _mounts()), "")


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
