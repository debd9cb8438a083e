"""From --memory, --workers and the scheduler options to a runner that keeps the cap."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from streamq.containers.locations import Location
from streamq.engine.runners.machine import default_memory_cap, usable_cores
from streamq.engine.runners.runner import Runner
from streamq.engine.runners.threads import ThreadRunner
from streamq.errors import InputError
from streamq.planning.memory import MemoryNeeds
from streamq.results import Progress
from streamq.sizes import parse_size

if TYPE_CHECKING:
    from distributed import Client

_THREADS_PER_CORE_FOR_URLS = 4  # They mostly wait.
_UNLIMITED = 2**62


class Allotment(NamedTuple):
    cap: int
    workers: int
    peak: int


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
        return Allotment(cap, workers, needs.peak(workers))

    @contextmanager
    def runner(self, needs: MemoryNeeds) -> Iterator[Runner]:
        if not self.is_cluster:
            yield ThreadRunner(self.allot(needs).workers, self.progress)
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
