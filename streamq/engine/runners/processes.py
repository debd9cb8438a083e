"""Processes that run the threads' tasks, since the Python between kernel calls shares one lock.

multiprocessing would either fork a process that has threads, or run the user's script again. These
start afresh, get their kernels from the driver, and end when it does, even if it is killed.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain, zip_longest
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from streamq import notices
from streamq.codecs.kernels import catalog
from streamq.containers.folder import Folder
from streamq.errors import StreamqError

Result = TypeVar("Result")

_START = (
    "import os, sys; sys.path[:] = sys.argv[1].split(os.pathsep); "
    f"from {__name__} import serve; serve(sys.argv[2:])"
)
_RESULT, _FAILURE, _KERNEL = range(3)


class Processes:
    def __init__(self, count: int, threads: int) -> None:
        """They share the `threads` among them. They start with the first task."""
        self._shares = [len(range(first, threads, count)) for first in range(count)]
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._children: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._lock = threading.Lock()

    def _start(self) -> None:
        try:
            started = [self._start_one(share) for share in self._shares]
        except OSError as error:
            self.close()
            notices.tell(
                f"Worker processes cannot start ({error.strerror}), so threads do the work."
            )
            return
        for connection in filter(None, chain.from_iterable(zip_longest(*started))):  # In turn.
            self._idle.put(connection)

    def _start_one(self, threads: int) -> list[Connection]:
        with ExitStack() as theirs:
            descriptors = []
            for _ in range(threads):
                ours, other = Pipe()
                self._connections.append(ours)
                descriptors.append(theirs.enter_context(other).fileno())
            path = os.pathsep.join(each for each in sys.path if isinstance(each, str))
            # -P keeps out the current folder, which may be a checkpoint's. A session of its own
            # keeps Ctrl-C from a task that the driver wants to finish.
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, path, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        self._children.append(child)
        return self._connections[-threads:]

    def execute(self, task: Callable[[], Result]) -> Result:
        if not _is_local(task):
            return task()
        with self._lock:
            if self._shares:
                self._start()
                self._shares = []
        if not self._children:
            return task()
        data, connection = _pickled(task), self._idle.get()
        try:
            kind, value = _ask(connection, data)
            while kind == _KERNEL:
                kind, value = _ask(connection, pickle.dumps(_outcome(catalog.machine_code, *value)))
        finally:
            self._idle.put(connection)
        return _result((kind, value))  # type: ignore[no-any-return]

    def close(self) -> None:
        while self._children:
            self._children.pop().communicate()  # It ends at the end of its input.
        while self._connections:
            self._connections.pop().close()


def _pickled(task: object) -> bytes:
    try:
        return pickle.dumps(task, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        import cloudpickle  # It takes closures, but is four times as slow, and holds the GIL.

        return cloudpickle.dumps(task)  # type: ignore[no-any-return]


def _outcome(action: Callable[..., object], *arguments: object) -> tuple[int, Any]:
    try:
        return _RESULT, action(*arguments)
    except Exception as error:
        return _FAILURE, error


def _result(outcome: tuple[int, Any]) -> Any:
    if outcome[0] == _FAILURE:
        raise outcome[1]
    return outcome[1]


def _ask(connection: Connection, data: bytes) -> Any:
    try:
        connection.send_bytes(data)
        return connection.recv()
    except (EOFError, OSError):
        raise StreamqError(
            "A worker process has died, perhaps for lack of memory. Run the same command again, "
            "with a lower --memory or with STREAMQ_PROCESSES=0; finished work is kept."
        ) from None


def _is_local(task: object) -> bool:
    """A remote folder's client and its temporary file are the driver's."""
    values = getattr(task, "__dict__", {}).values()
    folders = [getattr(each, "folder", each) for each in values]
    folders = [each for each in folders if isinstance(each, Folder)]
    return bool(folders) and all(folder.is_local for folder in folders)


def serve(descriptors: list[str]) -> None:
    own = threading.local()

    def ask_driver(*kernel: Any) -> Any:
        own.connection.send((_KERNEL, kernel))
        return _result(own.connection.recv())

    def work(connection: Connection) -> None:
        own.connection = connection
        try:
            while data := connection.recv_bytes():
                connection.send(_outcome(lambda own: pickle.loads(own)(), data))
        finally:
            os._exit(1)  # Or the driver would wait for ever.

    catalog.compile_elsewhere(ask_driver)
    for descriptor in descriptors:
        threading.Thread(target=work, args=[Connection(int(descriptor))], daemon=True).start()
    sys.stdin.buffer.read()
    os._exit(0)
