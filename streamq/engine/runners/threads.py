"""Dask's threaded scheduler. Kernels, checksums and I/O all release the GIL."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from streamq.containers.folder import FileStat, Folder
from streamq.engine.runners.runner import Result, Runner
from streamq.engine.state.lock import Fence
from streamq.engine.tasks import Item, batches
from streamq.results import Progress
from streamq.sizes import MiB

_TASKS_IN_GRAPH = 256  # Dask's memory grows with the graph, so a job is many small ones.
_TASK_BYTES = 24 * MiB
_MOST_LANES, _TASKS_IN_LANE = 4, 48


class ThreadRunner(Runner):
    is_cluster = False

    def __init__(self, workers: int, progress: Progress | None) -> None:
        self.workers = self.driver_threads = workers
        self.progress = progress

    def admit(self, source: Folder, files: Mapping[str, FileStat], fence: Fence | None) -> None:
        """Threads see what the driver sees."""

    def batches(
        self, source: Folder, pieces: Iterable[Item], size: Callable[[Item], int]
    ) -> Iterator[list[Item]]:
        """A spooled source is read in lanes that lie far apart, so each has its own connection."""
        pending = batches(pieces, size, _TASK_BYTES)
        lanes = min(self.workers, _MOST_LANES) if source.is_spooled else 1
        if lanes == 1:
            yield from pending
        while stretch := list(itertools.islice(pending, lanes * _TASKS_IN_LANE)):
            for step in range(_TASKS_IN_LANE):
                yield from stretch[step::_TASKS_IN_LANE]

    def run(self, tasks: Iterable[Callable[[], Result]], collect: Callable[[Result], None]) -> None:
        import dask.threaded

        def run_one(task: Callable[[], Result]) -> None:
            collect(task())

        pending = iter(tasks)
        pool = ThreadPoolExecutor(self.workers, thread_name_prefix="streamq")
        try:
            while wave := list(itertools.islice(pending, max(_TASKS_IN_GRAPH, 8 * self.workers))):
                # Dask starts with the last key, so count down to keep the reads in order.
                graph = {
                    f"task-{len(wave) - number:06}": (partial(run_one, task),)
                    for number, task in enumerate(wave)
                }
                dask.threaded.get(graph, list(graph), pool=pool, chunksize=1)
        finally:
            # Dask raises while other tasks still write. Let them finish, and be journaled.
            pool.shutdown(wait=True, cancel_futures=True)
