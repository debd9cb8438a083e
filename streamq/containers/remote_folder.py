"""A prefix behind an fsspec URL, read by byte ranges and with retries."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import numpy as np

from streamq.containers.checksums import checksum
from streamq.containers.dtypes import Buffer, Bytes
from streamq.containers.folder import FileStat, Folder, Span
from streamq.containers.retries import wait_out_limit
from streamq.errors import InputError, StreamqError
from streamq.extras import missing_extra

Result = TypeVar("Result")

RETRY_PAUSES = (0.1, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
_VERSION_KEYS = ("ETag", "etag", "blob_id", "generation", "LastModified", "Last-Modified", "mtime")
_VERSIONED_BY_CONTENT = ("s3", "s3a", "hf")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "http": "aiohttp", "https": "aiohttp"}


class RefusedError(InputError):
    """The server would not let us in."""


class RemoteFolder(Folder):
    def __init__(self, url: str) -> None:
        self.protocol = url.partition("://")[0].lower()
        self.is_http = self.protocol in ("http", "https")
        base, mark, query = url.partition("?") if self.is_http else (url, "", "")
        self.url, self._query = base.rstrip("/"), mark + query
        try:
            parts = urlsplit(url)
            is_sound = not self.is_http or (parts.hostname and parts.port != 0)
        except ValueError:
            is_sound = False
        if not is_sound:  # The URL is not shown, since a password in it could not be told apart.
            raise InputError(f"The {self.protocol}:// URL has no valid host or port. Check it.")

    def locate(self, name: str = "") -> str:
        # Leave out any password or signature: messages end up in logs.
        host = urlsplit(self.url).netloc
        shown = self.url.replace(host, host.rpartition("@")[2], 1)
        return f"{shown}/{name}" if name else shown

    def _path(self, name: str) -> str:
        return f"{self.url}/{quote(name) if self.is_http else name}".rstrip("/") + self._query

    def _filesystem(self) -> Any:
        import fsspec

        options: dict[str, Any] = {"use_listings_cache": self.protocol == "hf"}
        if self.is_http:
            options["client_kwargs"] = {"trust_env": True}
        try:
            return fsspec.core.url_to_fs(self.url, **options)[0]
        except ImportError as error:
            if package := _PACKAGES.get(self.protocol):
                raise missing_extra("remote", f"{self.locate()} needs {package}") from None
            raise InputError(
                f"{self.locate()} needs a package that is not installed. {error}"
            ) from None
        except ValueError as error:
            raise InputError(f"{self.locate()}: {error}. Check the URL.") from None

    def _attempt(self, name: str, action: Callable[[Any, str], Result]) -> Result:
        filesystem = self._filesystem()
        pauses, limits = iter(RETRY_PAUSES), 0
        while True:
            try:
                return action(filesystem, self._path(name))
            except (StreamqError, FileExistsError):
                raise
            except Exception as error:  # Each backend has error classes of its own.
                # The HTTP backend reports every failure as "not found", with the real one inside.
                cause = (error.__cause__ or error) if self.is_http else error
                status = _http_status(cause)
                if status == 412:  # A create-only write found the name taken.
                    raise FileExistsError(self.locate(name)) from None
                if isinstance(cause, FileNotFoundError) or status in (404, 416):
                    raise FileNotFoundError(2, "No such file", self.locate(name)) from None
                if _is_refusal(cause) or status in (401, 403):
                    raise RefusedError(
                        f"{self.locate(name)}: access was refused ({type(cause).__name__}). "
                        "Check the URL, and the credentials on this host."
                    ) from None
                if status == 429:
                    reply = getattr(cause, "response", cause)
                    wait_out_limit(self.locate(), getattr(reply, "headers", None) or {}, limits)
                    limits += 1
                    continue
                if (pause := next(pauses, None)) is None:
                    detail = str(cause).replace(self._query, "").replace(self.url, self.locate())
                    raise StreamqError(
                        f"{self.locate(name)}: {len(RETRY_PAUSES) + 1} attempts failed, the last "
                        f"with {type(cause).__name__}: {detail}. When the server is back, run the "
                        "same command again; finished work is kept."
                    ) from None
                time.sleep(pause)

    def stat(self, name: str) -> FileStat | None:
        try:
            return self._entry(name, self._attempt(name, lambda fs, path: fs.info(path)))
        except FileNotFoundError:
            return None

    def list(self, subfolder: str = "") -> dict[str, FileStat]:
        def children(filesystem: Any, path: str) -> dict[str, FileStat]:
            own = filesystem._strip_protocol(path).rstrip("/")
            found = {
                info["name"].rstrip("/").rpartition("/")[2]: info
                for info in sorted(filesystem.ls(path, detail=True), key=lambda i: i["name"])
                if info["name"].rstrip("/") != own
            }
            above = f"{subfolder}/" if subfolder else ""
            return {name: self._entry(above + name, info) for name, info in found.items()}

        try:
            return self._attempt(subfolder, children)
        except FileNotFoundError:
            return {}

    def _entry(self, name: str, info: dict[str, Any]) -> FileStat:
        is_folder = info["type"] == "directory"
        if info.get("size") is None and not is_folder:
            raise InputError(
                f"{self.locate(name)}: the server does not give its size, so it cannot be read by "
                "byte ranges. Download the model and give its folder instead."
            )
        size = info.get("size") or 0
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        # With no version to go by, the stamp is empty and is never trusted.
        stamp = f"{size}:{version}" if version else ""
        if stamp and self.protocol not in _VERSIONED_BY_CONTENT:
            # A web server's ETag is often just a size and a time, which two models can share.
            stamp += ":" + checksum(f"{self.locate(name)}{self._query}".encode(errors="replace"))
        return FileStat(size, stamp, version, is_folder)

    def read(self, span: Span) -> Bytes:
        def fetch(filesystem: Any, path: str) -> bytes:
            stop = span.offset + span.size
            if self.is_http:
                return self._fetch_http(filesystem, path, span)
            if self.protocol == "hf":  # Its cat_file would read ahead, and throw that away.
                with filesystem.open(path, cache_type="none") as file:
                    file.seek(span.offset)
                    return bytes(file.read(span.size))
            return bytes(filesystem.cat_file(path, start=span.offset, end=stop))

        try:
            data = self._attempt(span.file, fetch) if span.size else b""
        except FileNotFoundError:
            raise self.missing(span) from None
        if len(data) != span.size:
            raise self.missing(span)
        return np.frombuffer(data, np.uint8)

    def _fetch_http(self, filesystem: Any, path: str, span: Span) -> bytes:
        # Unlike cat_file, a file object notices a server that ignores the range.
        stop = span.offset + span.size
        with filesystem.open(path, cache_type="none", size=stop) as file:
            file.seek(span.offset)
            try:
                return bytes(file.read(span.size))
            except ValueError:
                raise InputError(
                    f"{self.locate(span.file)}: the server does not serve byte ranges. "
                    "Download the model and give its folder instead."
                ) from None

    def create(self, name: str, data: Buffer) -> bool:
        try:
            self._attempt(name, lambda fs, path: fs.pipe_file(path, bytes(data), mode="create"))
        except FileExistsError:
            return False
        return True

    def replace(self, name: str, data: Buffer, scratch: str) -> None:
        self._attempt(name, lambda fs, path: fs.pipe_file(path, bytes(data)))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._attempt(name, lambda fs, path: fs.rm_file(path))

    def remove_tree(self, subfolder: str) -> None:
        for name, entry in self.list(subfolder).items():
            if entry.is_folder:
                self.remove_tree(f"{subfolder}/{name}")
            else:
                self.remove([f"{subfolder}/{name}"])

    def remove_if_empty(self, subfolder: str) -> None:
        """An object store has no empty folders."""

    def sync(self, names: Iterable[str]) -> None:
        """An object is durable once its upload returns."""


def _http_status(error: BaseException) -> int | None:
    """From the Hub client's error, from aiohttp's, or from botocore's inside that of s3fs."""
    if code := getattr(getattr(error, "response", None), "status_code", None):
        return int(code)
    response = getattr(error.__cause__, "response", None)
    metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
    status: int | None = getattr(error, "status", metadata.get("HTTPStatusCode"))
    return status


def _is_refusal(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or type(error).__name__ == "NoCredentialsError"
