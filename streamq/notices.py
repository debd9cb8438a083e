"""What a user should hear while a job runs, such as why it waits. By default it is logged."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Listener = Callable[[str], None]

_listeners: list[Listener] = [logging.getLogger("streamq").warning]
_this_thread = threading.local()


def tell(text: str) -> None:
    (getattr(_this_thread, "listener", None) or _listeners[-1])(text)


@contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    """From all threads."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def relayed_by(listener: Listener) -> Iterator[None]:
    """From this thread alone, since a cluster's worker may serve several jobs."""
    _this_thread.listener = listener
    try:
        yield
    finally:
        _this_thread.listener = None


@contextmanager
def told_once() -> Iterator[None]:
    """For several jobs that have the same to say."""
    listener, told = _listeners[-1], set()

    def once(text: str) -> None:
        if text not in told:
            told.add(text)
            listener(text)

    with heard_by(once):
        yield
