"""Dask's threaded scheduler. On a large machine, each thread hands its task to a process."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, Self

from streamq.containers.folder import FileStat, Folder
from streamq.engine.runners.runner import Pending, Result, Runner
from streamq.engine.state.lock import Fence
from streamq.engine.tasks import Item, batches
from streamq.results import Progress
from streamq.sizes import MiB

# Dask's memory grows with the graph, so a job is many small ones. Each is read ahead while the one
# before it runs.
_TASKS_IN_GRAPH = 12
_MOST_GRAPHS = 4  # At once. A long task may hold its graph open.
_TASK_BYTES = 24 * MiB
_MOST_LANES, _TASKS_IN_LANE = 4, 48


class ThreadRunner(Runner):
    is_cluster = False

    def __init__(self, workers: int, progress: Progress | None, processes: int = 0) -> None:
        self.slots = self.driver_threads = workers
        self.progress, self.sends_tasks = progress, processes > 0
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="streamq")
        self._processes = None
        if processes:
            from streamq.engine.runners.processes import Processes

            self._processes = Processes(processes, workers)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._processes:
            self._processes.close()

    def admit(self, source: Folder, files: Mapping[str, FileStat], fence: Fence | None) -> None:
        """Threads see what the driver sees."""

    def batches(
        self, source: Folder, pieces: Iterable[Item], size: Callable[[Item], int]
    ) -> Iterator[list[Item]]:
        """A spooled source is read in lanes that lie far apart, so each has its own connection."""
        pending = batches(pieces, size, _TASK_BYTES)
        lanes = min(self.slots, _MOST_LANES) if source.is_spooled else 1
        if lanes == 1:
            yield from pending
        while stretch := list(islice(pending, lanes * _TASKS_IN_LANE)):
            for step in range(_TASKS_IN_LANE):
                yield from stretch[step::_TASKS_IN_LANE]

    def _execute(self, task: Callable[[], Result]) -> Result:
        return self._processes.execute(task) if self._processes else task()

    def submit(self, task: Callable[[], Result]) -> Pending[Result]:
        return self._pool.submit(self._execute, task)

    def run(
        self, tasks: Iterable[Callable[[], Result] | None], collect: Callable[[Result], None]
    ) -> None:
        pending, size = iter(tasks), max(_TASKS_IN_GRAPH, 3 * self.slots)
        with _Graphs(self._pool, lambda task: collect(self._execute(task))) as graphs:
            while (graph := _next_graph(pending, size)) is not None:
                graphs.start(graph)


def _next_graph(tasks: Iterator[Item | None], size: int) -> list[Item] | None:
    """None once there are no more. It is cut short where no task is ready."""
    graph: list[Item] = []
    for task in tasks:
        graph += [] if task is None else [task]
        if task is None or len(graph) == size:
            return graph
    return graph or None


class _Graphs:
    """Starts each as soon as all tasks of the one before have started, so that no thread waits."""

    def __init__(self, pool: ThreadPoolExecutor, run_one: Callable[[Any], None]) -> None:
        self._pool, self._run_one = pool, run_one
        self._schedulers = ThreadPoolExecutor(_MOST_GRAPHS, thread_name_prefix="scheduler")
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="reader")
        self._changed = threading.Condition()
        self._waiting, self._has_ended = 0, False
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def start(self, tasks: list[Any]) -> None:
        import dask.threaded

        for task in tasks:
            if read_ahead := getattr(task, "read_ahead", None):
                self._reader.submit(read_ahead)
        with self._changed:
            self._changed.wait_for(lambda: not (tasks and self._waiting) or self._failure)
            if self._failure:
                raise self._failure
            self._waiting += len(tasks)
        # Dask starts with the last key, so count down to keep the reads in order.
        graph = {f"task-{len(tasks) - n:06}": (partial(self._run, t),) for n, t in enumerate(tasks)}
        if graph:
            get = partial(dask.threaded.get, graph, list(graph), pool=self._pool, chunksize=1)
            self._schedulers.submit(self._guarded, get)

    def _run(self, task: Any) -> None:
        with self._changed:
            self._waiting -= 1
            is_wanted = not (self._has_ended or self._failure)
            if not self._waiting:
                self._changed.notify_all()
        if is_wanted:
            self._guarded(partial(self._run_one, task))

    def _guarded(self, action: Callable[[], object]) -> None:
        try:
            action()
        except BaseException as failure:
            with self._changed:
                self._failure = self._failure or failure
                self._changed.notify_all()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Tasks that have started always finish, and so are journaled."""
        try:
            self._has_ended = kind is not None
            self._schedulers.shutdown()
        except BaseException:
            self._has_ended = True
            self._schedulers.shutdown()
            raise
        finally:
            self._reader.shutdown(cancel_futures=True)
        if self._failure and kind is None:
            raise self._failure
