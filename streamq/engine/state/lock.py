"""One run at a time for each output. A dead run's lock needs no clean-up."""

import errno
import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from streamq.containers.folder import Folder, MissingBytesError, Span
from streamq.containers.local_folder import LocalFolder
from streamq.engine.state.job_record import RECORD, WORK
from streamq.engine.state.lease import HeldError, is_leased, leased
from streamq.errors import InputError, StreamqError

_LOCK = f"{WORK}/lock"
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)  # Two on macOS.


@dataclass(frozen=True)
class Fence:
    """A file that exists while a run is the output's writer. Its tasks may outlive it."""

    folder: Folder
    name: str

    def stands(self) -> bool:
        try:
            self.folder.read(Span(self.name, 0, 1))
        except MissingBytesError:
            return False
        return True

    def check(self) -> None:
        if not self.stands():
            raise StreamqError(
                f"{self.folder.locate()} was moved, or another run has taken it over, so this "
                "one stops. `streamq status` shows where the job stands."
            )


@contextmanager
def locked(folder: Folder) -> Iterator[Fence]:
    """On exit the work folder is removed, unless it holds the record of an unfinished job."""
    if isinstance(folder, LocalFolder) and folder.path(WORK).is_symlink():
        raise InputError(
            f"{folder.locate(WORK)} is a link, and streamq neither writes nor deletes through "
            "one. Remove the link."
        )
    is_new = folder.stat("") is None if isinstance(folder, LocalFolder) else False
    with ExitStack() as stack:
        if is_new:
            stack.callback(folder.remove_if_empty, "")
        stack.callback(folder.remove_if_empty, WORK)
        try:
            if not (isinstance(folder, LocalFolder) and _take_file_lock(folder, stack)):
                stack.enter_context(leased(folder))
        except HeldError:
            raise InputError(
                f"Another streamq run is writing {folder.locate()}. Wait for it or stop it; "
                "`streamq status` shows its progress."
            ) from None
        leftovers = [name for name in folder.list(WORK) if name.endswith((".fence", ".tmp"))]
        folder.remove(f"{WORK}/{name}" for name in leftovers)
        fence = Fence(folder, f"{WORK}/{uuid.uuid4().hex}.fence")
        stack.callback(_tidy, fence)
        folder.create(fence.name, b"\n")
        yield fence


def _tidy(fence: Fence) -> None:
    folder = fence.folder
    with suppress(StreamqError, OSError):  # The next run tidies what is left.
        if not fence.stands():
            return
        folder.remove([fence.name])
        if folder.stat(RECORD) is None:
            remove_job_folders(folder)
            folder.remove([_LOCK, f"{WORK}/.DS_Store"])  # Finder's, which would keep the folder.


def remove_job_folders(folder: Folder, keep: str = "") -> None:
    for name in folder.list(WORK):
        if name.startswith("job-") and f"{WORK}/{name}" != keep:
            folder.remove_tree(f"{WORK}/{name}")


def _take_file_lock(folder: LocalFolder, stack: ExitStack) -> bool:
    """False where the filesystem has no locks."""
    for _ in range(10):  # `status` holds the lock for an instant, and a run that ends removes it.
        folder.make_folder(WORK)
        with ExitStack() as attempt:
            try:
                # Not `folder.opened`, which would give the lock's name to every later error.
                descriptor = os.open(folder.path(_LOCK), os.O_RDWR | os.O_CREAT, 0o666)
                attempt.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(descriptor), folder.path(_LOCK).stat()):
                    stack.push(attempt.pop_all())
                    return True
            except (BlockingIOError, FileNotFoundError):
                time.sleep(0.03)
            except OSError as error:
                if error.errno in NO_LOCKS:
                    return False
                raise
    raise HeldError


def is_locked(folder: Folder) -> bool:
    if isinstance(folder, LocalFolder):
        try:
            with folder.opened(_LOCK, os.O_RDONLY) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, *NO_LOCKS):
                raise
    return is_leased(folder)
