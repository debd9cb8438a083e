"""The record of an unfinished job. An output is finished when it has a manifest and no record."""

import re
from pathlib import PurePosixPath

import msgspec

from streamq.containers.folder import Folder, is_safe_name
from streamq.containers.limits import JSON_ERRORS
from streamq.containers.local_folder import LocalFolder
from streamq.errors import InputError

WORK = ".streamq-work"
RECORD = f"{WORK}/job.json"
EARLY = f"{WORK}/early"  # For stages that run before their job has a plan, as for a budget.
UPDATE = f"{WORK}/update"  # An output of its own, which then takes the place of the finished one.
VERSION = 1  # Of the record, and of the journal beside it.
_OF_GGUF = re.compile(
    r"mmproj-model\.gguf|model(-[0-9]{5}-of-[0-9]{5})?\.gguf|streamq-manifest\.json"
)


class Owned(msgspec.Struct, frozen=True):
    """What streamq writes in an output, and so all that it may delete there."""

    files: tuple[str, ...] = ()  # In the order of publishing.
    arrays: tuple[str, ...] = ()  # Folders of zarr chunks.

    def __post_init__(self) -> None:
        names = self.files + self.arrays
        if not all(is_safe_name(name) and name.partition("/")[0] != WORK for name in names):
            raise ValueError("it names a file outside the output")

    def refuse_outside(self, folder: Folder) -> None:
        """A name that looks safe may lead through a link, or to a GGUF file's neighbour."""
        outside: list[str] = []
        if folder.is_named_as_file:
            names = (name for name in self.files + self.arrays if not _OF_GGUF.fullmatch(name))
            outside = list(filter(folder.stat, names))
        elif isinstance(folder, LocalFolder):
            inner = {*self.arrays, *(name.rpartition("/")[0] for name in self.files)} - {""}
            steps = {str(p) for name in inner for p in (name, *PurePosixPath(name).parents[:-1])}
            outside = sorted(name for name in steps if folder.path(name).is_symlink())
        if outside:
            raise InputError(
                f"The manifest or job record of {folder.locate()} claims "
                f"{folder.locate(outside[0])}, which is a link or no part of that output. "
                "Move it away, or choose another output."
            )

    def __add__(self, other: "Owned") -> "Owned":
        return Owned(self.files + other.files, self.arrays + other.arrays)

    def __sub__(self, other: "Owned") -> "Owned":
        files, arrays = set(other.files), set(other.arrays)
        return Owned(
            tuple(name for name in self.files if name not in files),
            tuple(name for name in self.arrays if name not in arrays),
        )


class JobRecord(msgspec.Struct, frozen=True):
    version: int
    id: str  # Random, so that no two jobs share a work file, whatever tasks outlive them.
    fingerprint: str
    identity: dict[str, str]
    pieces: int
    source_bytes: int
    stamps: dict[str, str]  # Of the source files that the journal's receipts are true of.
    owned: Owned
    inherited: Owned  # What an earlier job wrote here.
    cleared: bool = False  # Whether that has been removed.
    publishing: bool = False

    def __post_init__(self) -> None:
        if not self.id.isalnum():
            raise ValueError("its id is malformed")
        # What is inherited is removed once more just before publishing.
        if self.cleared and self.inherited != Owned(arrays=(self.inherited - self.owned).arrays):
            raise ValueError("it would have the job's own files removed")

    @property
    def folder(self) -> str:
        return f"{WORK}/job-{self.id}"


class _Versioned(msgspec.Struct):
    version: int


def read_record(folder: Folder) -> JobRecord | None:
    data = folder.read_whole(RECORD)
    if data is None:
        return None
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if version > VERSION:
            raise InputError(
                f"{folder.locate(RECORD)} has format version {version}, from a newer streamq. "
                "Upgrade streamq to continue this job."
            )
        record = msgspec.json.decode(data, type=JobRecord)
    except JSON_ERRORS as error:
        raise InputError(
            f"{folder.locate(RECORD)} is damaged ({error}), so this job cannot continue. "
            f"Delete {folder.locate()} and run the command again."
        ) from None
    record.inherited.refuse_outside(folder)
    return record


def write_record(folder: Folder, record: JobRecord) -> JobRecord:
    record.inherited.refuse_outside(folder)
    folder.replace(RECORD, msgspec.json.encode(record), WORK)
    folder.sync([RECORD])
    return record
