"""One commit of a model on the Hub, streamed in few requests, because the Hub counts them."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from urllib.parse import urljoin

from streamq.containers.dtypes import Bytes
from streamq.containers.folder import FileStat, Span
from streamq.containers.hub_replies import Attempts, ReplyError, is_on_hub
from streamq.containers.remote_folder import RemoteFolder
from streamq.containers.spool import BLOCK, Chunks, Spool
from streamq.errors import InputError, StreamqError

_MOST_REDIRECTS = 10
_LEAST_TIMEOUT = 60  # Seconds of silence.

# A worker gets a copy of the folder with each task, and all of them share one spool.
_spools: weakref.WeakValueDictionary[object, Spool] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class HubFolder(RemoteFolder):
    is_spooled = True

    def __init__(
        self, model: str, commit: str, files: Mapping[str, FileStat], inside: str = ""
    ) -> None:
        """`files` are all of the commit's, and `inside` is a subfolder."""
        super().__init__(f"hf://{model}@{commit}/{inside}")
        self._arguments = model, commit, files, inside
        self._files, self._above = files, f"{inside}/" if inside else ""
        key = model, commit, frozenset(files.items())
        with _lock:
            self._spool = _spools[key] = _spools.get(key) or Spool(_Requests(model, commit, files))

    def __reduce__(self) -> tuple[Any, ...]:
        return HubFolder, self._arguments

    def stat(self, name: str) -> FileStat | None:
        if entry := self._files.get(self._above + name):
            return entry
        return FileStat(0, is_folder=True) if self.list(name) else None

    def list(self, subfolder: str = "") -> dict[str, FileStat]:
        above = self._above + (f"{subfolder}/" if subfolder else "")
        entries = {}
        for path in sorted(path for path in self._files if path.startswith(above)):
            name, below, _ = path.removeprefix(above).partition("/")
            entries[name] = FileStat(0, is_folder=True) if below else self._files[path]
        return entries

    def _read_onward(self, span: Span) -> Bytes:
        return self.read(span, is_onward=True)

    def read(self, span: Span, is_onward: bool = False) -> Bytes:
        entry = self._files.get(path := self._above + span.file)
        if entry is None or entry.size < span.offset + span.size:
            raise self.missing(span)
        return self._spool.read(Span(path, span.offset, span.size), entry.size, is_onward)


class _Requests:
    """Resolves each file once, and again when the URL that it was given stops working."""

    def __init__(self, model: str, commit: str, files: Mapping[str, FileStat]) -> None:
        self._model, self._commit, self._files = model, commit, files
        self._resolved: dict[str, str] = {}
        self._turns: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def __call__(self, span: Span) -> Chunks:
        """A reply that breaks off is taken up where it stopped."""
        attempts = Attempts(self._model, self._commit)
        at, stop = span.offset, span.offset + span.size
        while at < stop:
            try:
                with ExitStack() as stack:
                    with self._turns[span.file]:
                        response = self._open(stack, span.file, at, stop)
                    position = self._start_of(response, span.file, at)
                    for chunk in response.iter_bytes():
                        part = chunk[max(0, at - position) : stop - position]
                        position += len(chunk)
                        if part:
                            at += len(part)
                            attempts.made_progress()
                            yield part
                        if position > stop:
                            break
                if at < stop:
                    raise EOFError("a reply ended early")
            except Exception as error:  # The client's transport errors share no base class.
                if at < stop:
                    attempts.failed(error)

    def _open(self, stack: ExitStack, file: str, start: int, stop: int) -> Any:
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        origin = hf_hub_url(self._model, file, revision=self._commit)
        url = (known := self._resolved.pop(file, None)) or origin
        timeout = max(_LEAST_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        for _ in range(_MOST_REDIRECTS):
            stack.close()
            headers = build_hf_headers(token=None if is_on_hub(url) else False)
            headers["Accept-Encoding"] = "identity"
            # A URL that is signed for a request with a range may serve only that range.
            if url == known or not (is_on_hub(url) and f"/resolve/{self._commit}/" in url):
                headers["Range"] = f"bytes={start}-{stop - 1}"
            response = stack.enter_context(
                get_session().stream(
                    "GET", url, headers=headers, follow_redirects=False, timeout=timeout
                )
            )
            if response.has_redirect_location:
                response.read()
                url = urljoin(url, response.headers["Location"])
            elif response.is_success:
                known = self._resolved[file] = url
                if "Range" in headers or not start:
                    return response
            elif response.is_server_error or response.status_code in (408, 429):
                if "Range" in headers:  # It is busy, and the URL is still good.
                    self._resolved[file] = url
                raise ReplyError(response)
            elif url == known:
                url, known = origin, None
            else:
                raise ReplyError(response)
        raise StreamqError(f"{origin} redirects without end. Check HF_ENDPOINT and any proxy.")

    def _start_of(self, response: Any, file: str, wanted: int) -> int:
        """Where in the file a reply begins, once it is known to be of that file."""
        place, size = f"hf://{self._model}/{file}", str(self._files[file].size)
        if response.status_code == 206:
            span, _, total = response.headers.get("Content-Range", "").partition("/")
            if span.startswith(f"bytes {wanted}-") and total in (size, "*"):
                return wanted
        elif wanted > BLOCK:
            raise InputError(f"{place}: the server does not serve byte ranges. Download the model.")
        elif "Content-Encoding" in response.headers or (
            response.headers.get("Content-Length", size) == size
        ):
            return 0
        raise StreamqError(
            f"{place}: the reply is not from the file that the Hub lists. Check HF_ENDPOINT and "
            "any proxy, then run the same command again."
        )
