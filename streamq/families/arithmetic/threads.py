"""Runs the independent parts of a layer side by side."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Threads:
    pool: Executor | None = None
    count: int = 1

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """In order, so that sums do not depend on timing, and only a few results ahead."""
        if self.pool is None or self.count == 1:
            yield from map(work, items)
            return

        def quietly(item: Item) -> Result:
            with np.errstate(all="ignore"):  # Each thread has its own.
                return work(item)

        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(self.pool.submit(quietly, item))
            if len(running) > 2 * self.count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
