"""An importance matrix: the mean squared activation that meets each column of each weight."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.dtypes import Floats
from streamq.containers.folder import Folder, Span
from streamq.containers.limits import BadFileError
from streamq.containers.locations import Location, folder_at, is_url, local_path
from streamq.errors import InputError, explained_os_errors
from streamq.importance.imatrix_formats import StoredEntry, read_contents
from streamq.planning.rounding import ImportanceRow


@dataclass(frozen=True)
class Imatrix:
    """Holds only offsets and checksums; the values are read again when they are asked for."""

    folder: str
    file: str
    datasets: tuple[str, ...]
    chunk_count: int
    entries: dict[str, StoredEntry] = field(repr=False)
    _checksums: dict[str, str] = field(repr=False)
    _rows: dict[str, list[str]] = field(default_factory=dict, repr=False)  # Their checksums.

    @property
    def path(self) -> str:
        return folder_at(self.folder).locate(self.file)

    @property
    def checksum(self) -> str:
        """Of the tensors' names and values alone."""
        return combined_checksum(
            f"{name}={sum_};" for name, sum_ in sorted(self._checksums.items())
        )

    def fits(self, name: str, experts: int, columns: int) -> bool:
        entry = self.entries.get(name)
        if entry is None or entry.length != experts * columns:
            return False
        # llama.cpp keeps a single count for all the matrices of a 3-D weight that is not routed.
        return not entry.counts or len(entry.counts) in (1, experts)

    def importance(self, name: str, experts: int, columns: int) -> Floats | None:
        """[experts, columns], with one expert for a dense weight. None if there is no entry."""
        entry = self.entries.get(name)
        if entry is None:
            return None
        if not self.fits(name, experts, columns):
            parts = len(entry.counts) if entry.counts else 1
            found = f"{parts} x " * (parts > 1) + f"{entry.length // parts:,}"
            wanted = f"{experts} x " * (experts > 1) + f"{columns:,}"
            raise InputError(
                f"{self.path} has {found} values for {name}, where this model needs {wanted}. "
                "It was made for another model: give one that was made from this one."
            )
        folder = folder_at(self.folder)
        values = _means(folder, self.file, entry)
        if _checksum(values) != self._checksums[name]:
            raise _changed(folder, self.file)
        return _never_zero(values.reshape(experts, columns))

    def unseen(self, name: str, experts: int, columns: int) -> list[bool]:
        """Readies an entry for `row`. Whether each row is neutral; empty if there is no entry."""
        if (values := self.importance(name, experts, columns)) is None:
            return []
        self._rows[name] = list(map(_checksum, values))
        # The legacy format marks an expert that was never routed only by its ones.
        return list((values == 1).all(axis=1).tolist())

    def row(self, entry: str, matrix: int) -> ImportanceRow:
        (offset, length, counts, calls), checksums = self.entries[entry], self._rows[entry]
        columns, count = length // len(checksums), counts and (counts[matrix % len(counts)],)
        stored = StoredEntry(offset + 4 * columns * matrix, columns, count, calls)
        return partial(_read_row, self.folder, self.file, stored, checksums[matrix])


def _read_row(location: str, file: str, stored: StoredEntry, expected: str) -> Floats:
    folder = folder_at(location)
    values: Floats = _never_zero(_means(folder, file, stored)[None])[0]
    if _checksum(values) != expected:
        raise _changed(folder, file)
    return values


def _never_zero(rows: Floats) -> Floats:
    rows[~rows.any(axis=1)] = 1
    return rows


def read_imatrix(path: Location) -> Imatrix:
    """Checks every value, one tensor at a time."""
    whole = str(path if is_url(path) else local_path(path).absolute())
    parent, _, file = whole.rpartition("/")
    parent = parent or "/"
    folder = folder_at(parent)
    try:
        with explained_os_errors(whole):
            found = folder.stat(file)
            if found is None or found.is_folder:
                raise BadFileError("it is a folder" if found else "there is no such file")
            entries, datasets, chunk_count = read_contents(folder, file, found.size)
            checksums = {
                name: _checksum(_checked(name, _means(folder, file, entry)))
                for name, entry in entries.items()
            }
    except BadFileError as error:
        raise InputError(
            f"{whole} cannot be used as an importance matrix: {error}. "
            "Give a whole file as llama-imatrix writes it, or leave out --imatrix."
        ) from None
    return Imatrix(parent, file, datasets, chunk_count, entries, checksums)


def _means(folder: Folder, file: str, entry: StoredEntry) -> Floats:
    stored = folder.read(Span(file, entry.offset, 4 * entry.length)).view("<f4")
    with np.errstate(all="ignore"):
        calls = np.float32(entry.calls)
        if entry.counts is None:
            return np.asarray(stored / calls, np.float32)
        counts = np.array(entry.counts, np.float32)[:, None]
        sums = stored.reshape(len(counts), -1)
        means: Floats = sums / counts
        unseen = counts[:, 0] == 0
        means[unseen] = np.where(np.isfinite(sums[unseen]) & (sums[unseen] >= 0), 1, sums[unseen])
        # Round as the legacy format does, so that one run gives the same bits in either.
        means *= calls
        means /= calls
        return means.reshape(-1)


def _checked(name: str, values: Floats) -> Floats:
    if not (values.min() >= 0 and values.max() < np.inf):
        at = int(np.argmin(np.isfinite(values) & (values >= 0)))
        raise BadFileError(f"{name} has the importance {values[at]} at position {at:,}")
    return values


def _checksum(values: Floats) -> str:
    return checksum(values.view(np.uint8))


def _changed(folder: Folder, file: str) -> InputError:
    return InputError(
        f"{folder.locate(file)} has changed since the job was planned. "
        "Restore the file, then run the same command again."
    )
