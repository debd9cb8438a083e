"""From --memory, --workers and the scheduler options to a runner that keeps the cap."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from streamq.containers.locations import Location
from streamq.engine.runners.machine import default_memory_cap, usable_cores
from streamq.engine.runners.runner import Runner
from streamq.engine.runners.threads import ThreadRunner
from streamq.errors import InputError
from streamq.planning.memory import PROCESS, MemoryNeeds
from streamq.results import Progress
from streamq.sizes import parse_size

if TYPE_CHECKING:
    from distributed import Client

_THREADS_PER_CORE_FOR_URLS = 4  # They mostly wait.
_UNLIMITED = 2**62
_FEWEST_CORES_FOR_PROCESSES = 3
_FETCHING = 4  # Workers that wait for a URL, beside those that have a core.


class Allotment(NamedTuple):
    cap: int
    workers: int
    peak: int
    processes: int = 0


@dataclass(frozen=True)
class Resources:
    memory: int | str | None = None
    workers: int | None = None
    scheduler: str | None = None
    scheduler_file: Location | None = None
    client: "Client | None" = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if self.memory is not None:
            parse_size(self.memory, "--memory")
        if self.workers is not None and (type(self.workers) is not int or self.workers < 1):
            raise InputError(f"--workers {self.workers!r} is not a whole number from 1 up.")
        if self._clusters > 1:
            raise InputError("Give only one of --scheduler, --scheduler-file and client.")

    @property
    def _clusters(self) -> int:
        return sum(way is not None for way in (self.scheduler, self.scheduler_file, self.client))

    @property
    def is_cluster(self) -> bool:
        return self._clusters > 0

    def cap(self) -> int:
        return default_memory_cap() if self.memory is None else parse_size(self.memory, "--memory")

    def allot(self, needs: MemoryNeeds) -> Allotment:
        """On a cluster, of each worker. --workers is an upper bound, which the cap may lower."""
        cap = self.cap()
        wanted = self.workers or usable_cores() * (
            _THREADS_PER_CORE_FOR_URLS if needs.remote else 1
        )
        if self.is_cluster:
            needs = needs.on_dask_worker()
        workers = min(wanted, needs.tasks_within(cap))
        if self.is_cluster or not (most := _most_processes(needs, workers)):
            return Allotment(cap, workers, needs.peak(workers))
        # Beyond a few threads in one process, more add nothing, so a tight cap buys both.
        fewer = min(workers, most + _FETCHING * needs.remote)
        fewer = min(fewer, (cap - needs.peak(0)) // (needs.each_task + PROCESS // 2))
        processes = min(fewer, most, (cap - needs.peak(fewer)) // PROCESS)
        if processes < 2:
            return Allotment(cap, workers, needs.peak(workers))
        return Allotment(cap, fewer, needs.peak(fewer) + processes * PROCESS, processes)

    @contextmanager
    def runner(self, needs: MemoryNeeds) -> Iterator[Runner]:
        if not self.is_cluster:
            _, workers, _, processes = self.allot(needs)
            with closing(ThreadRunner(workers, self.progress, processes)) as threads:
                yield threads
            return
        from streamq.engine.runners.cluster import ClusterRunner, connect

        # The driver's own memory and cores say nothing about a worker's.
        cap = _UNLIMITED if self.memory is None else parse_size(self.memory, "--memory")
        at_once = min(self.workers or _UNLIMITED, needs.on_dask_worker().tasks_within(cap))
        with ExitStack() as stack:
            file = os.fspath(self.scheduler_file) if self.scheduler_file else None
            client = self.client or stack.enter_context(connect(self.scheduler, file))
            runner = ClusterRunner(client, at_once, self.progress)
            with runner.watch.running():
                yield runner


def _most_processes(needs: MemoryNeeds, workers: int) -> int:
    if (asked := os.environ.get("STREAMQ_PROCESSES")) in ("0", "1"):
        return workers * int(asked)
    cores = min(workers, usable_cores())
    return cores * (
        needs.suits_processes and cores >= _FEWEST_CORES_FOR_PROCESSES and bool(sys.executable)
    )
