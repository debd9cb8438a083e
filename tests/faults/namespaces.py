"""Network namespaces that have only a loopback, and relays that join them over Unix sockets.

Run as a program, it is the far host: a Dask worker, and its ends of the relays.
"""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys
import threading
import time

HOST = "127.0.0.1"
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP.


def in_new_namespace(*command):
    as_root = ["--user", "--map-root-user"] if os.geteuid() else []
    return ["unshare", *as_root, "--net", *map(str, command)]


def refusal():
    """Why this system gives no namespace, if it gives none."""
    try:
        ending = subprocess.run(
            in_new_namespace(sys.executable, __file__), capture_output=True, text=True
        )
    except OSError as error:
        return str(error)
    return (
        (ending.stderr.strip() or "unshare failed").splitlines()[-1] if ending.returncode else None
    )


def raise_loopback():
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


class Link:
    """Relays that fail together. An end is a port on this loopback, or a Unix socket's path."""

    def __init__(self, delay=0.0):
        self.delay, self._refusing, self._open = delay, False, set()
        self._flowing = threading.Event()
        self._flowing.set()

    def relay(self, entrance, destination):
        listener, address = _socket_for(entrance)
        listener.bind(address)
        listener.listen()
        _in_background(self._accept, listener, destination)

    def stall(self):
        """As when packets are lost: connections stay open, and nothing arrives."""
        self._flowing.clear()

    def drop(self):
        self._refusing = True
        _shut(*self._open.copy())

    def restore(self):
        self._refusing = False
        self._flowing.set()

    def _accept(self, listener, destination):
        while True:
            _in_background(self._join, listener.accept()[0], destination)

    def _join(self, caller, destination):
        callee, address = _socket_for(destination)
        with caller, callee, contextlib.suppress(OSError):
            self._open.add(caller)
            if not self._refusing:
                callee.connect(address)
                replies = _in_background(self._carry, callee, caller)
                self._carry(caller, callee)
                replies.join()
        self._open.discard(caller)

    def _carry(self, origin, destination):
        with contextlib.suppress(OSError):
            while data := origin.recv(2**20):
                time.sleep(self.delay)
                self._flowing.wait()
                destination.sendall(data)
        _shut(origin, destination)


def _socket_for(end):
    if isinstance(end, int):
        return socket.socket(), (HOST, end)
    return socket.socket(socket.AF_UNIX), str(end)


def _shut(*connections):
    for connection in connections:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _be_far_host(scheduler_port, scheduler_socket, port, own_socket):
    from distributed.cli.dask_worker import main

    link = Link()
    link.relay(int(scheduler_port), scheduler_socket)
    link.relay(own_socket, int(port))
    # Without --host, Dask would look for its address by way of a public one.
    options = ["--host", HOST, "--worker-port", port, "--dashboard-address", f"{HOST}:0"]
    options += ["--no-dashboard", "--no-nanny", "--nthreads", "1", "--death-timeout", "60"]
    main([f"tcp://{HOST}:{scheduler_port}", *options])


if __name__ == "__main__":
    raise_loopback()
    if sys.argv[1:]:
        _be_far_host(*sys.argv[1:])
