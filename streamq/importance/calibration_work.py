"""What a calibration keeps beside its output, so that it can continue after any layer."""

import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import torch
from numpy.lib.format import read_array, write_array

from streamq.containers.gguf_output import STEM, SUFFIX, GgufOutput
from streamq.containers.local_folder import sync_drive
from streamq.engine.stage import KeptWorkspace
from streamq.engine.state.job_record import RECORD, WORK
from streamq.errors import InputError
from streamq.forward.forward_pass import ForwardPass
from streamq.forward.states import States
from streamq.importance.imatrix import read_imatrix
from streamq.importance.imatrix_formats import MeasuredEntry

VERSION = 1
_PREFIX = "calibration-"
_DAMAGE = (zipfile.BadZipFile, FileNotFoundError, EOFError)


def stage_name(fingerprint: str) -> str:
    return f"{_PREFIX}{VERSION}-{fingerprint}"


def refuse_other_file(output: GgufOutput) -> None:
    """Only an importance matrix may be replaced."""
    path = output.path(STEM + SUFFIX)
    try:
        if os.path.lexists(path):
            read_imatrix(path)
    except InputError:
        raise InputError(
            f"{path} exists, and is not an importance matrix. Choose another name."
        ) from None
    if output.stat(RECORD):
        raise InputError(f"An unfinished job is writing {path}. Choose another name.")


def has_progress(output: GgufOutput, stage: str = f"{_PREFIX}*") -> bool:
    return any(output.path(WORK).glob(f"{stage}/states-*"))


class CalibrationWork:
    """Zip files of arrays, whose checksums show damage."""

    def __init__(self, workspace: KeptWorkspace, restart: bool) -> None:
        output = workspace.fence.folder
        assert isinstance(output, GgufOutput)
        self._output, self._name = output, workspace.subfolder
        self.folder = output.path(self._name)
        for name in (f"{WORK}/{name}" for name in output.list(WORK) if name.startswith(_PREFIX)):
            if name != self._name and not restart and any(output.path(name).glob("states-*")):
                raise InputError(
                    f"{output.path(WORK)} holds an unfinished calibration with other weights, "
                    "tokens or versions. Repeat that command, or add --restart to discard it."
                )
            if name != self._name or restart:
                output.remove_tree(name)
        output.make_folder(self._name)

    def save_sums(self, stage: str, entries: Iterable[MeasuredEntry]) -> None:
        joined = ((e.name, np.column_stack([e.sums, e.counts])) for e in entries)
        self._save(f"sums-{stage}", joined)

    def sums(self, stage: str) -> Iterator[MeasuredEntry]:
        for name, joined in self._load(f"sums-{stage}"):
            yield MeasuredEntry(name, joined[:, :-1], joined[:, -1])

    def save_states(self, layers_done: int, states: States) -> None:
        """By sequence, since the next run may have other batches."""
        sequences = (sequence.numpy() for batch in states for sequence in batch)
        self._save(f"states-{layers_done}", ((str(n), each) for n, each in enumerate(sequences)))
        for older in self.folder.glob("states-*"):
            if older.name != f"states-{layers_done}":
                older.unlink()

    def restore_states(self, forward: ForwardPass, states: States) -> int | None:
        """How many layers were done, or None if the files are damaged."""
        done = max((int(p.name.partition("-")[2]) for p in self.folder.glob("states-*")), default=0)
        if not done:
            return 0
        if not all(map(self._is_whole, [f"states-{done}", *(f"sums-{n}" for n in range(done))])):
            return None
        sequences = (torch.from_numpy(each) for _, each in self._load(f"states-{done}"))
        for batch, tokens in enumerate(forward.batches):
            states[batch] = torch.stack([next(sequences) for _ in tokens])
        return done

    @contextmanager
    def publishing(self) -> Iterator[BinaryIO]:
        with self._writing("imatrix") as stream:
            yield stream
        refuse_other_file(self._output)
        self._output.move(f"{self._name}/imatrix", STEM + SUFFIX)
        self._output.sync([])
        self._output.remove_tree(self._name)

    def discard_if_idle(self) -> None:
        """A pass that stopped in its first layer has nothing to continue from."""
        if not any(self.folder.glob("states-*")):
            self._output.remove_tree(self._name)

    @contextmanager
    def _writing(self, name: str) -> Iterator[BinaryIO]:
        partial = self.folder / "partial"
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            sync_drive(stream.fileno())
        partial.replace(self.folder / name)

    def _save(self, name: str, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
        with self._writing(name) as stream, zipfile.ZipFile(stream, "w") as archive:
            for key, array in arrays:
                with archive.open(key, "w", force_zip64=True) as member:
                    write_array(member, array, allow_pickle=False)

    def _load(self, name: str) -> Iterator[tuple[str, np.ndarray]]:
        with zipfile.ZipFile(self.folder / name) as archive:
            for key in archive.namelist():
                with archive.open(key) as member:
                    yield key, read_array(member, allow_pickle=False)

    def _is_whole(self, name: str) -> bool:
        try:
            with zipfile.ZipFile(self.folder / name) as archive:
                return archive.testzip() is None
        except _DAMAGE:
            return False
