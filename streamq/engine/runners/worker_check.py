"""Runs on a Dask worker: is it fit for this job, and has it memory for one more task?"""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.folder import FileStat, Folder, Span
from streamq.containers.local_folder import LocalFolder
from streamq.engine.runners.runner import Result
from streamq.engine.state.lock import Fence
from streamq.errors import InputError, StreamqError, bulleted
from streamq.version import __version__

_SAMPLES = 16
_SAMPLE_BYTES = 1024


@functools.cache
def build_name() -> str:
    """Two checkouts can share a version and differ, so this covers the code too."""
    package = Path(__file__).parents[2]
    modules = sorted(package.rglob("[!.]*.py"))  # macOS puts ._NAME beside NAME on some volumes.
    code = combined_checksum(checksum(path.read_bytes()) for path in modules)
    return f"{__version__} ({code[:8]})"


def describe_file(folder: Folder, name: str, entry: FileStat | None) -> str:
    """What two hosts agree on if they see the same file."""
    if entry is None:
        return "missing"
    if entry.modified and not isinstance(folder, LocalFolder):
        return f"{entry.size} {entry.modified}"
    size = min(entry.size, _SAMPLE_BYTES)
    starts = {(entry.size - size) * number // (_SAMPLES - 1) for number in range(_SAMPLES)}
    samples = (checksum(folder.read(Span(name, start, size))) for start in sorted(starts))
    return f"{entry.size} {entry.modified} {combined_checksum(samples)}"


@dataclass(frozen=True)
class Expectations:
    run: str
    build: str
    source: Folder
    files: Mapping[str, str]
    fence: Fence | None
    tasks_at_once: int

    def problem(self) -> str | None:
        if build_name() != self.build:
            return f"it has streamq {build_name()}, and the driver has {self.build}"
        try:
            for name, expected in self.files.items():
                found = describe_file(self.source, name, self.source.stat(name))
                if found != expected:
                    fault = "is missing" if found == "missing" else "differs in size, time or bytes"
                    return f"for it, {self.source.locate(name)} {fault}"
            if self.fence and not self.fence.stands():
                return f"it does not see the driver's {self.fence.folder.locate()}"
        except (StreamqError, OSError) as error:
            return str(error)
        return None


def unfit(problems: str) -> InputError:
    return InputError(
        f"The cluster cannot run this job:{problems}Give the scheduler and every worker the same "
        "streamq, and the workers the same source and output at the same paths."
    )


_lock = threading.Lock()
_admitted_runs: set[str] = set()


@functools.cache
def _turns(tasks_at_once: int) -> threading.Semaphore:
    return threading.Semaphore(tasks_at_once)


def admit(expected: Expectations) -> str | None:
    with _lock:
        problem = None if expected.run in _admitted_runs else expected.problem()
        if problem is None:
            _admitted_runs.add(expected.run)
        return problem


@dataclass(frozen=True)
class Checked(Generic[Result]):
    """Each task carries the check, since a worker may join at any time."""

    expected: Expectations
    task: Callable[[], Result]

    def __call__(self) -> Result:
        from distributed import get_worker

        if problem := admit(self.expected):
            raise unfit(bulleted([f"worker {get_worker().address}: {problem}"]))
        with _lock:
            turns = _turns(self.expected.tasks_at_once)
        with turns:
            return self.task()
