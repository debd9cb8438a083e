"""A web server for a model's folder, on 127.0.0.1. It counts the bytes that it sends."""

import contextlib
import http.server
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote


class Server(http.server.ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Ranges)
        self.folder, self.sent, self.lock = folder, 0, threading.Lock()

    def handle_error(self, *_: object) -> None:
        """A client that was killed."""

    def send(self, handler: http.server.BaseHTTPRequestHandler, file: Path, run: range) -> None:
        with file.open("rb") as stream:
            handler.connection.sendfile(stream, run.start, len(run))


class _Ranges(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Server

    def do_HEAD(self) -> tuple[Path, range] | None:
        if not (file := self.server.folder / Path(unquote(self.path)).name).is_file():
            return self.send_error(404)
        found = file.stat()
        run = range(found.st_size)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        self.send_response(206 if wanted else 200)
        if wanted:
            run = run[int(wanted[1]) : int(wanted[2]) + 1 if wanted[2] else None]
            self.send_header("Content-Range", f"bytes {run.start}-{run.stop - 1}/{found.st_size}")
        self.send_header("Content-Length", str(len(run)))
        self.send_header("ETag", f'"{found.st_mtime_ns}"')
        self.end_headers()
        return file, run

    def do_GET(self) -> None:
        if (found := self.do_HEAD()) and found[1]:
            with self.server.lock:
                self.server.sent += len(found[1])
            self.server.send(self, *found)

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def serving(server: Server, name: str) -> Iterator[str]:
    """Gives the model's URL."""
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_address[1]}/{name}"
    finally:
        server.shutdown()
        server.server_close()
