"""Where a task puts the pieces that it makes."""

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from streamq.containers.dtypes import Bytes
from streamq.containers.folder import Span
from streamq.containers.local_folder import LocalFolder, write_fully
from streamq.engine.makers import Slot
from streamq.engine.state.job_record import WORK
from streamq.engine.state.lock import Fence


class Sink(ABC):
    def for_one_attempt(self) -> "Sink":
        """Dask may run a task twice, on two hosts at once."""
        return self

    def close(self) -> None:  # noqa: B027
        """Ends an attempt, also one that failed."""

    @abstractmethod
    def write(self, slots: Sequence[Slot], parts: Sequence[Bytes]) -> Span | None:
        """Returns where the parts went, if not to their slots."""


@dataclass
class InPlace(Sink):
    """Straight into the output's files. Only for one host: NFS would mix up neighbouring ranges."""

    folder: LocalFolder
    _descriptors: dict[str, int] = field(default_factory=dict)

    def for_one_attempt(self) -> Sink:
        return InPlace(self.folder)

    def write(self, slots: Sequence[Slot], parts: Sequence[Bytes]) -> None:
        for slot, part in zip(slots, parts, strict=True):
            if slot.file not in self._descriptors:
                self._descriptors[slot.file] = os.open(self.folder.locate(slot.file), os.O_WRONLY)
            try:
                write_fully(self._descriptors[slot.file], slot.offset, part)
            except OSError as error:
                error.filename = self.folder.locate(slot.file)
                raise

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


@dataclass
class Staged(Sink):
    """Into a new file that no other attempt knows of."""

    folder: LocalFolder
    job_folder: str
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    length: int = 0

    def for_one_attempt(self) -> Sink:
        return Staged(self.folder, self.job_folder)

    def write(self, slots: Sequence[Slot], parts: Sequence[Bytes]) -> Span:
        file, start = f"{self.job_folder}/{self.name}.staged", self.length
        if not start:
            self.folder.resize(file, 0)
        for part in parts:
            self.folder.write_at(file, self.length, part)
            self.length += part.size
        return Span(file, start, self.length - start)


@dataclass
class Chunks(Sink):
    """A zarr chunk for each part. Only a run whose fence stands may overwrite one.

    So a task that outlives its driver can never replace a later job's chunk.
    """

    fence: Fence

    def write(self, slots: Sequence[Slot], parts: Sequence[Bytes]) -> None:
        folder = self.fence.folder
        for slot, part in zip(slots, parts, strict=True):
            chunk = np.pad(part, (0, slot.padding)) if slot.padding else part
            if not folder.create(slot.file, chunk):
                self.fence.check()
                folder.replace(slot.file, chunk, WORK)


class Discard(Sink):
    def write(self, slots: Sequence[Slot], parts: Sequence[Bytes]) -> None:
        pass
