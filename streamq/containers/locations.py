"""From a path or URL, as a user types it, to a folder."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from streamq.containers.folder import Folder
from streamq.containers.gguf_output import GgufOutput, is_gguf_name
from streamq.containers.local_folder import LocalFolder
from streamq.containers.remote_folder import RemoteFolder
from streamq.errors import InputError

Location = str | os.PathLike[str]


def is_url(location: Location) -> bool:
    text = os.fspath(location)
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text)) and not text.startswith("file://")


def local_path(location: Location) -> Path:
    text = os.fspath(location)
    if text.startswith("file://") and not os.path.lexists(text := text.removeprefix("file://")):
        text = unquote(text)  # A URL spells a space as %20.
    if not text or "\0" in text:
        raise InputError(f"{text!r} is not a path. Give a file, a folder or a URL.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown ~name)


def folder_at(location: Location) -> Folder:
    if is_url(location):
        return RemoteFolder(os.fspath(location))
    return LocalFolder(local_path(location))


def output_at(location: Location) -> Folder:
    if (
        not is_url(location)
        and is_gguf_name((path := local_path(location)).name)
        and not os.path.isdir(path)  # noqa: PTH112 (Path's raises where a name is too long)
    ):
        return GgufOutput(path)
    return folder_at(location)
