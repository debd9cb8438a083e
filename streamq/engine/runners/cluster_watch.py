"""Watches a cluster for members that stop answering, though their connections stay open."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from streamq import notices

SILENT_SECONDS = 60.0  # Workers report every few seconds at most.
_LOOKS = 30  # In that time.


class Watch:
    """It has a thread of its own, since a call that involves a silent worker does not return."""

    def __init__(self, client: Any) -> None:
        self._client, self._ended = client, threading.Event()
        self.topic = f"streamq-{uuid.uuid4().hex}"  # For what workers have to tell the user.
        self.warnings: list[str] = []
        self._suspects: set[str] = set()
        self._named: set[str] = set()
        self._relayed = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        threading.Thread(target=self._look_until_ended, name="streamq-watch", daemon=True).start()
        try:
            yield
        finally:
            self._ended.set()

    def _look_until_ended(self) -> None:
        while not self._ended.wait(SILENT_SECONDS / _LOOKS):
            with suppress(Exception):  # The job's own calls report a cluster that has failed.
                try:
                    self._look()
                except TimeoutError:
                    self._name_once("scheduler", "The Dask scheduler", "The job waits for it.")

    def _ask(self, method: Callable[..., Any], *arguments: object) -> Any:
        """The scheduler may stop between any two questions."""
        return self._client.sync(method, *arguments, callback_timeout=SILENT_SECONDS)

    def _look(self) -> None:
        workers = self._ask(self._client.run_on_scheduler, _silences)
        silent = {address for address, (_, seconds) in workers.items() if seconds > SILENT_SECONDS}
        # Twice in a row, since all seem silent to a scheduler that has itself just woken.
        confirmed, self._suspects = silent & self._suspects, silent
        self._named &= silent
        for address in sorted(confirmed):
            name = workers[address][0]
            worker = f"Worker {address}" if name == address else f"Worker {name} at {address}"
            if silent == workers.keys():
                self._name_once(address, worker, "The job waits for it, or for a new worker.")
                continue
            self.warnings.append(
                f"{worker} did not answer for {SILENT_SECONDS:.0f} s. It was removed from the "
                "cluster, and its pieces went to other workers."
            )
            notices.tell(self.warnings[-1])
            self._ask(self._client.run_on_scheduler, _remove, address)
        events = self._ask(self._client.get_events, self.topic)
        for _, text in events[self._relayed :]:
            notices.tell(text)
        self._relayed = len(events)

    def _name_once(self, key: str, member: str, outcome: str) -> None:
        if key not in self._named and not self._ended.is_set():
            self._named.add(key)
            notices.tell(f"{member} has not answered for {SILENT_SECONDS:.0f} s. {outcome}")


def _silences(dask_scheduler: Any) -> dict[str, tuple[str, float]]:
    """By the scheduler's own clock."""
    workers = dask_scheduler.workers.items()
    return {address: (str(each.name), time.time() - each.last_seen) for address, each in workers}


async def _remove(address: str, dask_scheduler: Any) -> None:
    """As Dask itself would, minutes later. The worker shuts down if it ever wakes."""
    await dask_scheduler.remove_worker(address, stimulus_id=f"streamq-silent-{time.time()}")
