"""A lock for places that have none: a numbered file that its holder keeps rewriting.

A lease is dead when it stops changing, so no clocks are compared.
"""

import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from streamq.containers.folder import Folder, MissingBytesError
from streamq.containers.limits import JSON_ERRORS
from streamq.engine.state.job_record import WORK
from streamq.errors import StreamqError

RENEW_SECONDS = 2.0
EXPIRE_SECONDS = 15.0
_PREFIX = "lease-"
_NAME = re.compile(_PREFIX + "[0-9]{8}")


class HeldError(Exception):
    """Another live run holds the lock."""


class _Holder(msgspec.Struct):
    host: str
    pid: int
    token: str
    renewals: int = 0


def _this_host() -> str:
    """Where our process ids hold. Containers and cloned machines share names, but not those."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return f"{socket.gethostname()} {psutil.boot_time()}"  # Macs often keep their default name.


def _leases(folder: Folder) -> list[str]:
    return sorted(f"{WORK}/{name}" for name in folder.list(WORK) if _NAME.fullmatch(name))


def _read(folder: Folder, name: str) -> bytes | None:
    try:
        return folder.read_whole(name)
    except MissingBytesError:  # It was rewritten under us, so its holder lives.
        return uuid.uuid4().bytes


def _died_here(lease: bytes) -> bool:
    try:
        holder = msgspec.json.decode(lease, type=_Holder)
        here = holder.host == _this_host()
        return here and psutil.Process(holder.pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except (*JSON_ERRORS, psutil.Error, ValueError):
        return False


def _is_renewed(folder: Folder, name: str) -> bool:
    first = _read(folder, name)
    if first is None or _died_here(first):
        return False
    deadline = time.monotonic() + EXPIRE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 4)
        if (latest := _read(folder, name)) != first:
            return latest is not None
    return False


def is_leased(folder: Folder) -> bool:
    return any(_is_renewed(folder, name) for name in _leases(folder))


@contextmanager
def leased(folder: Folder) -> Iterator[None]:
    dead = _leases(folder)
    if any(_is_renewed(folder, name) for name in dead):
        raise HeldError
    number = int(dead[-1].rpartition("-")[2]) + 1 if dead else 1
    name = f"{WORK}/{_PREFIX}{number:08}"
    holder = _Holder(_this_host(), os.getpid(), uuid.uuid4().hex)
    claim = msgspec.json.encode(holder)
    # Our own first attempt may have created it, if only the reply was lost.
    if not folder.create(name, claim) and _read(folder, name) != claim:
        raise HeldError

    stop = threading.Event()

    def renew() -> None:
        while not stop.wait(RENEW_SECONDS):
            holder.renewals += 1
            with suppress(StreamqError, OSError):  # If another run takes over, its fence stops us.
                folder.replace(name, msgspec.json.encode(holder), WORK)

    renewer = threading.Thread(target=renew, name="lease", daemon=True)
    renewer.start()
    try:
        if set(_leases(folder)) - {name, *dead}:
            raise HeldError
        folder.remove(dead)
        yield
    finally:
        stop.set()
        renewer.join()
        with suppress(StreamqError, OSError):
            folder.remove([name])
