"""A place that holds files: a directory, or a prefix in an object store."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from streamq.containers.dtypes import Buffer, Bytes
from streamq.errors import InputError
from streamq.sizes import GiB, MiB, format_size

WINDOW_BYTES = 8 * MiB
LARGEST_WHOLE_READ = GiB
_UNWRITABLE = re.compile(r"[\0\ud800-\udfff]")  # JSON can spell these, and no file name can.


class Span(msgspec.Struct, frozen=True, array_like=True, gc=False, order=True):
    file: str
    offset: int
    size: int


class FileStat(msgspec.Struct, frozen=True, gc=False):
    size: int
    stamp: str = ""  # Changes whenever the contents may have.
    modified: str = ""  # The part of the stamp that all hosts agree on.
    is_folder: bool = False


class MissingBytesError(InputError):
    """A file is absent, or ends before the bytes that were asked for."""


class Folder(ABC):
    """File names are relative, with `/`. A folder holds no handles, so it can go to a worker."""

    is_named_as_file = False  # Then it shares its directory with files that are not its own.
    is_local = False  # Then any process on this host can read it cheaply.
    is_spooled = False  # Then it is best read in long runs, and by one process each.

    @abstractmethod
    def locate(self, name: str = "") -> str:
        """The path or URL of a file, for messages."""

    @abstractmethod
    def stat(self, name: str) -> FileStat | None: ...

    @abstractmethod
    def list(self, subfolder: str = "") -> dict[str, FileStat]:
        """One level of entries, by bare name. A folder that does not exist is empty."""

    @abstractmethod
    def read(self, span: Span) -> Bytes:
        """Exactly these bytes, or `MissingBytesError`. Keep the result only while it is needed."""

    @abstractmethod
    def create(self, name: str, data: Buffer) -> bool:
        """Write a new file. If the name is taken, write nothing and return False."""

    @abstractmethod
    def replace(self, name: str, data: Buffer, scratch: str) -> None:
        """Write a file all at once. Any temporary file goes in the subfolder `scratch`."""

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None:
        """Remove those of these files that exist."""

    @abstractmethod
    def remove_tree(self, subfolder: str) -> None: ...

    @abstractmethod
    def remove_if_empty(self, subfolder: str) -> None: ...

    @abstractmethod
    def sync(self, names: Iterable[str]) -> None:
        """Make these files, or their absence, survive a power cut."""

    def shown(self, name: str) -> str:
        """A file's name as the user sees it."""
        return name

    def read_whole(self, name: str) -> bytes | None:
        entry = self.stat(name)
        if entry is None or entry.is_folder:
            return None
        if entry.size > LARGEST_WHOLE_READ:
            raise InputError(
                f"{self.locate(name)} is {format_size(entry.size)}, far too large for a file of "
                "its kind. Replace it with a good copy."
            )
        return self.read(Span(name, 0, entry.size)).tobytes()

    def read_each(self, spans: Sequence[Span]) -> Iterator[Bytes]:
        """The bytes of each span in turn. Neighbours share one window, and so one request."""
        first = 0
        while first < len(spans):
            file, start, size = spans[first].file, spans[first].offset, spans[first].size
            stop = first + 1
            while (
                stop < len(spans)
                and (spans[stop].file, spans[stop].offset) == (file, start + size)
                and size + spans[stop].size <= WINDOW_BYTES
            ):
                size += spans[stop].size
                stop += 1
            window = self._read_onward(Span(file, start, size))
            for span in spans[first:stop]:
                yield window[span.offset - start : span.offset - start + span.size]
            del window
            first = stop

    def read_ahead(self, spans: Iterable[Span]) -> None:  # noqa: B027
        """These will be read soon. It may wait for the disk, and ignores faults."""

    def _read_onward(self, span: Span) -> Bytes:
        """For a reader that will not come back for what lies before."""
        return self.read(span)

    def missing(self, span: Span) -> MissingBytesError:
        return MissingBytesError(
            f"{self.locate(span.file)} is gone, or now ends before byte "
            f"{span.offset + span.size:,}. Restore the file, then run the same command again."
        )


def is_safe_name(name: str) -> bool:
    """Whether a name that came from a file stays inside its folder."""
    steps = name.split("/")
    return not _UNWRITABLE.search(name) and all(step not in ("", ".", "..") for step in steps)
