"""Servers for remote sources and stores, on loopback only."""

import contextlib
import http.server
import os
import re
import shutil
import socket
import socketserver
import subprocess
import threading
import urllib.request

import pytest

from support.commands import wait_until


@contextlib.contextmanager
def serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        server.server_close()


class DroppingProxy(socketserver.ThreadingTCPServer):
    """Passes TCP through, but cuts a connection each time `every` bytes have gone by."""

    def __init__(self, port, every):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port, self.every, self.passed, self.drops = port, every, 0, 0


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            threading.Thread(target=self.pump, args=(upstream, self.request), daemon=True).start()
            self.pump(self.request, upstream)

    def pump(self, source, sink):
        proxy = self.server
        with contextlib.suppress(OSError):
            while data := source.recv(4096):
                proxy.passed += len(data)
                if proxy.passed > proxy.every:
                    proxy.passed, proxy.drops = 0, proxy.drops + 1
                    break
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class WebServer(http.server.ThreadingHTTPServer):
    def __init__(self, root, ranges=True):
        super().__init__(("127.0.0.1", 0), _Files)
        self.root, self.ranges = root, ranges
        self.failures = {}  # From a file's name to the number of 503s to answer first.

    def handle_error(self, *_):
        pass


class _Files(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.server.root / self.path.partition("?")[0].lstrip("/")
        if self.server.failures.get(path.name):
            self.server.failures[path.name] -= 1
            return self.send_error(503)
        if not path.is_file():
            return self.send_error(404)
        data = whole = path.read_bytes()
        wanted = self.server.ranges and re.fullmatch(
            r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""
        )
        self.send_response(206 if wanted else 200)
        if wanted:
            data = whole[int(wanted[1]) : int(wanted[2]) + 1]
            self.send_header("Content-Range", f"bytes {wanted[1]}-{wanted[2]}/{len(whole)}")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def s3_environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextlib.contextmanager
def seaweedfs(folder):
    """Yields the port of its S3 gateway."""
    program = shutil.which("weed")
    if not program:
        pytest.skip("SeaweedFS (`weed`) is not on PATH")
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    options = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        "-s3.ip.bind=127.0.0.1",
        "-s3.port.iceberg=0",
    ]
    options += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=50"]
    options += [f"-dir={folder}", *(f"-{name}={port}" for name, port in ports.items())]

    def is_writable():
        request = urllib.request.Request(
            f"http://127.0.0.1:{ports['filer.port']}/ready", b"x", method="PUT"
        )
        with contextlib.suppress(OSError), urllib.request.urlopen(request, timeout=30):
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            return True

    env = os.environ | s3_environment(ports["s3.port"])
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [program, "server", *options], stdout=log, stderr=log, cwd=folder, env=env
        )
    try:
        wait_until(is_writable, 120)
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()
