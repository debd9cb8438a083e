"""The task that fills a weight file, from the parts that a cluster's workers have staged."""

import fcntl
import os
import shutil
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import msgspec

from streamq.containers.checksums import checksum
from streamq.containers.folder import Span
from streamq.containers.local_folder import LocalFolder, write_fully
from streamq.engine.state.lock import NO_LOCKS, Fence
from streamq.errors import StreamqError

LOCK_SECONDS = 10.0


class StagedFile(msgspec.Struct, array_like=True):
    name: str
    # Each part's offset here, its size, its offset in the weight file, and its checksum.
    parts: list[tuple[int, int, int, str]]


@dataclass(frozen=True)
class FinishFile:
    """Copies staged parts into a weight file, skipping those in place, and writes its header."""

    folder: LocalFolder
    fence: Fence
    file: str
    header: bytes | None  # With none, more parts are to come.
    staged: list[bytes]  # Each an encoded StagedFile: as objects they could fill the driver.

    def __call__(self) -> int:
        """The bytes that are now in place."""
        with self.folder.opened(self.file, os.O_RDWR) as descriptor:
            deadline = time.monotonic() + LOCK_SECONDS
            while self.staged and not self._lock(descriptor):
                if time.monotonic() > deadline:
                    return 0 if self.header is None else self._finish_a_copy()
                time.sleep(LOCK_SECONDS / 100)
            return self._finish(descriptor)

    def _finish(self, descriptor: int) -> int:
        self.fence.check()
        total = self._copy_all(descriptor)
        write_fully(descriptor, 0, self.header or b"")
        os.fsync(descriptor)
        return total

    def _finish_a_copy(self) -> int:
        """A stopped worker keeps its lock. If it wakes, it writes to a file that has no name."""
        self.fence.check()
        copy = f"{self.file}.{uuid.uuid4().hex}"
        try:
            shutil.copyfile(self.folder.path(self.file), self.folder.path(copy))
            with self.folder.opened(copy, os.O_RDWR) as descriptor:
                total = self._finish(descriptor)
            self.fence.check()
            self.folder.move(copy, self.file)
        finally:
            self.folder.remove([copy])
        self.folder.sync([self.file])
        return total

    def _lock(self, descriptor: int) -> bool:
        """Keeps out an earlier attempt, which may still run on another host."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            raise StreamqError(
                f"{self.folder.locate()} is on a filesystem without locks, which a cluster needs "
                "to assemble the runtime's files. Mount it with locks and run the same command "
                "again, or write a .zarr output and `streamq export` it on one host."
            ) from None
        return True

    def _copy_all(self, descriptor: int) -> int:
        """The disk writes each staged file's parts while those of the next are copied."""
        is_blank, total = not os.fstat(descriptor).st_blocks, 0
        decode = msgspec.msgpack.Decoder(StagedFile).decode
        with ThreadPoolExecutor(1, thread_name_prefix="streamq") as pool:
            syncing: Future[None] | None = None
            for staged in map(decode, self.staged):
                total += self._copy(staged, descriptor, is_blank)
                if syncing:
                    syncing.result()  # Only one sync hears of a failed write.
                syncing = pool.submit(self._settle, staged, descriptor)
            if syncing:
                syncing.result()
        return total

    def _settle(self, staged: StagedFile, descriptor: int) -> None:
        os.fsync(descriptor)
        self.folder.evict(Span(self.file, offset, size) for _, size, offset, _ in staged.parts)

    def _copy(self, staged: StagedFile, descriptor: int, is_blank: bool) -> int:
        for start, size, offset, expected in staged.parts:
            if not is_blank and checksum(os.pread(descriptor, size, offset)) == expected:
                continue
            data = self.folder.read(Span(staged.name, start, size))
            if checksum(data) != expected:
                raise StreamqError(
                    f"{self.folder.locate(staged.name)} changed after it was written. Check the "
                    "filesystem, then run the same command again."
                )
            write_fully(descriptor, offset, data)
        return sum(size for _, size, _, _ in staged.parts)
