"""Runs, resumes and verifies jobs as on a Mac with an SMB volume. It needs a process of its own.

python -m support.like_macos SRC OUT...
"""

import errno
import fcntl
import mmap
import os
import resource
import sys
import traceback
from pathlib import Path

_LACKING = {
    os: (
        *("O_DIRECT", "O_NOATIME", "O_PATH", "O_TMPFILE", "copy_file_range", "fdatasync"),
        *("getxattr", "memfd_create", "posix_fadvise", "posix_fallocate", "preadv", "pwritev"),
        *("sched_getaffinity", "sched_setaffinity", "setxattr", "splice"),
    ),
    mmap: ("MADV_HUGEPAGE", "MAP_POPULATE"),
    resource: ("prlimit",),
}
_PAGE = 16384
_FULL_SYNC = 51
full_syncs = []


def _unsupported(*_, **__):
    raise OSError(errno.ENOTSUP, "Operation not supported")


def _watch(event, arguments):
    if event == "mmap.__new__" and arguments[3] % _PAGE:
        raise OSError(errno.EINVAL, "Invalid argument")
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if not any(name.startswith("psutil") for name in callers):  # It has other ways on a Mac.
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")


def become_a_mac():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for module, names in _LACKING.items():
        for name in names:
            vars(module).pop(name, None)
    mmap.PAGESIZE = mmap.ALLOCATIONGRANULARITY = _PAGE
    fcntl.flock = os.link = _unsupported
    control, fcntl.F_FULLFSYNC = fcntl.fcntl, _FULL_SYNC
    fcntl.fcntl = lambda *a: full_syncs.append(a) if a[1] == _FULL_SYNC else control(*a)
    sys.addaudithook(_watch)


def litter(folder):
    """What Finder leaves, and macOS on a volume that has no extended attributes."""
    for path in list(folder.rglob("[!.]*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X\xff")
        path.with_name(".DS_Store").write_bytes(b"\0\0\0\1Bud1")


def main(source, *outputs):
    become_a_mac()
    import streamq
    from support.interrupting import interrupt

    options = {"method": "search", "workers": 32, "memory": "8GiB"}
    for output in map(Path, outputs):
        done = interrupt(source, output, 0.2, method="search")
        litter(output.parent)
        assert streamq.quantize(source, output, **options).pieces_resumed == done
        assert full_syncs
        litter(output.parent)
        assert streamq.verify(output, workers=32, memory="8GiB").ok
        assert streamq.quantize(source, output, **options).already_finished


if __name__ == "__main__":
    main(*sys.argv[1:])
