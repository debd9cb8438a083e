"""dask distributed. Only descriptions of pieces go out, and only receipts come back."""

import itertools
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from streamq import notices
from streamq.containers.folder import FileStat, Folder
from streamq.engine.runners.cluster_watch import Watch
from streamq.engine.runners.runner import Pending, Result, Runner
from streamq.engine.runners.worker_check import (
    Checked,
    Expectations,
    admit,
    build_name,
    describe_file,
    unfit,
)
from streamq.engine.state.lock import Fence
from streamq.engine.tasks import Item, batches
from streamq.errors import InputError, StreamqError, bulleted
from streamq.results import Progress
from streamq.sizes import MiB

if TYPE_CHECKING:
    from distributed import Client

_TASKS_PER_THREAD = 3  # In flight: enough to hide a round trip, few enough to lose little.
_POLL_SECONDS = 1.0
_END: Any = object()
_TASK_BYTES = 64 * MiB
_SPOOLED_TASK_BYTES = 512 * MiB  # Each task takes a request or two of its own.


@contextmanager
def connect(address: str | None, scheduler_file: str | None) -> Iterator["Client"]:
    """TLS settings and time-outs come from Dask's own configuration."""
    import dask
    from distributed import Client

    place = address or scheduler_file
    if scheduler_file and not os.path.isfile(scheduler_file):  # noqa: PTH113
        raise InputError(
            f"{scheduler_file}: no such file. `dask scheduler --scheduler-file` writes it."
        )
    try:
        with dask.config.set({"distributed.client.direct-to-workers": False}):
            client = Client(address, scheduler_file=scheduler_file, set_as_default=False)
    except Exception as error:  # Addresses, files, TLS and sockets each fail in their own way.
        raise StreamqError(
            f"Cannot reach the Dask scheduler at {place} ({error}). Check that it runs, its "
            "address, and Dask's TLS settings."
        ) from None
    try:
        yield client
    finally:
        with suppress(Exception):
            client.close(timeout=5)


class ClusterRunner(Runner):
    is_cluster = sends_tasks = True

    def __init__(self, client: "Client", tasks_at_once: int, progress: Progress | None) -> None:
        self.client: Any = client
        self.tasks_at_once = tasks_at_once
        self.progress = progress
        self.watch = Watch(client)
        self.warnings = self.watch.warnings
        self._keys = itertools.count()
        self._threads, self.slots = 0, 1
        self._counted_at = 0.0

    def admit(self, source: Folder, files: Mapping[str, FileStat], fence: Fence | None) -> None:
        described = {name: describe_file(source, name, entry) for name, entry in files.items()}
        self._expected = Expectations(
            uuid.uuid4().hex, build_name(), source, described, fence, self.tasks_at_once
        )
        with _explained():
            while not self._count_threads():
                self.meter("waiting for workers", 1)
                time.sleep(_POLL_SECONDS / 2)
            problems = self._unlike_builds() or self._unfit_workers()
        if problems:
            raise unfit(bulleted(problems))

    def _unlike_builds(self) -> list[str]:
        def ask() -> str:  # Nested, so that it travels by value to where streamq may be missing.
            try:
                from streamq.engine.runners.worker_check import build_name as own_build
            except ImportError:
                return "no streamq"
            return f"streamq {own_build()}"

        answers = {"the scheduler": self.client.run_on_scheduler(ask)} | {
            f"worker {address}": answer
            for address, answer in self.client.run(ask, on_error="ignore").items()
        }
        return [
            f"{who}: it has {answer}, and the driver has {build_name()}"
            for who, answer in answers.items()
            if answer != f"streamq {build_name()}"
        ]

    def _unfit_workers(self) -> list[str]:
        expected = self._expected

        async def ask() -> str | None:  # On a thread, or slow reads would stop the heartbeat.
            import asyncio

            return await asyncio.to_thread(admit, expected)

        answers = self.client.run(ask, on_error="ignore")
        return [f"worker {address}: {problem}" for address, problem in answers.items() if problem]

    def _count_threads(self) -> int:
        if time.monotonic() - self._counted_at > _POLL_SECONDS or not self._threads:
            threads = self.client.nthreads().values()
            self._threads = sum(min(count, self.tasks_at_once) for count in threads)
            self._counted_at, self.slots = time.monotonic(), max(1, self._threads)
        return self._threads

    def batches(
        self, source: Folder, pieces: Iterable[Item], size: Callable[[Item], int]
    ) -> Iterator[list[Item]]:
        if source.is_spooled:
            return batches(pieces, size, _SPOOLED_TASK_BYTES, stretch=32)
        return batches(pieces, size, _TASK_BYTES)

    def submit(self, task: Callable[[], Result]) -> Pending[Result]:
        return _OnWorker(self._submit(task, priority=1), self._show_absence)

    def run(
        self, tasks: Iterable[Callable[[], Result] | None], collect: Callable[[Result], None]
    ) -> None:
        pending, has_more = iter(tasks), True
        in_flight: set[Any] = set()
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            while has_more or in_flight:
                with _explained():
                    most = _TASKS_PER_THREAD * max(1, self._count_threads())
                is_waiting = False
                while has_more and not is_waiting and len(in_flight) < most:
                    task = next(pending, _END)
                    has_more, is_waiting = task is not _END, task is None
                    if has_more and task:
                        in_flight.add(future := self._submit(task))
                        future.add_done_callback(finished.put)
                if not in_flight or (is_waiting and finished.empty()):
                    continue
                done = _drain(finished)
                in_flight -= set(done)
                for result in self._gather(done):
                    collect(result)
        finally:
            with suppress(Exception):  # Those that have started go on; the fence makes that safe.
                self.client.cancel(list(in_flight))

    def _submit(self, task: Callable[[], Result], priority: int = 0) -> Any:
        key = f"streamq-{self._expected.run}-{next(self._keys)}"
        with _explained():
            checked = Checked(self._expected, task)
            return self.client.submit(
                _outcome, checked, self.watch.topic, key=key, priority=priority
            )

    def _show_absence(self) -> None:
        if not self._threads:
            self.meter("waiting for workers", 1)

    def _gather(self, futures: list[Any]) -> Iterator[Any]:
        self._show_absence()
        with _explained():
            outcomes = self.client.gather(futures)
        for future in futures:
            future.release()
        yield from (result for result, error in outcomes if error is None)
        if errors := [error for _, error in outcomes if error is not None]:
            raise errors[0]


class _OnWorker:
    def __init__(self, future: Any, while_waiting: Callable[[], None]) -> None:
        self._future, self._while_waiting, self._is_cancelled = future, while_waiting, False
        self._has_ended = threading.Event()
        future.add_done_callback(lambda _, event=self._has_ended: event.set())

    def done(self) -> bool:
        return self._has_ended.is_set()

    def cancel(self) -> None:
        """It asks nothing of the scheduler, which may be gone. Dropping the future frees it."""
        self._is_cancelled = True

    def result(self) -> Any:
        while not self._has_ended.wait(_POLL_SECONDS):
            if self._is_cancelled:
                raise CancelledError
            self._while_waiting()
        with _explained():
            result, error = self._future.result()
        if error is not None:
            raise error
        return result


def _outcome(task: Callable[[], Result], topic: str) -> tuple[Result | None, Exception | None]:
    """Our errors come back as values, to tell a worker's full disk from a lost connection."""
    from distributed import get_worker

    worker = get_worker()
    try:
        with notices.relayed_by(lambda text: worker.log_event(topic, f"{worker.address}: {text}")):
            return task(), None
    except (StreamqError, OSError) as error:
        return None, error.with_traceback(None)


def _drain(finished: "queue.SimpleQueue[Any]") -> list[Any]:
    done = []
    with suppress(queue.Empty):
        done.append(finished.get(timeout=_POLL_SECONDS))
        while True:
            done.append(finished.get_nowait())
    return done


@contextmanager
def _explained() -> Iterator[None]:
    from distributed import KilledWorker

    try:
        yield
    except KilledWorker:
        raise StreamqError(
            "Several workers died on the same task. See their logs, and keep --memory below "
            "their own limit. Then run the same command again; finished work is kept."
        ) from None
    except (Exception, CancelledError) as error:  # Dask has no base class for its faults.
        raise StreamqError(
            f"The Dask cluster failed ({type(error).__name__}: {error}). When it is back, run "
            "the same command again; finished work is kept."
        ) from None
