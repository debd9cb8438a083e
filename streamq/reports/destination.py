"""Where the page goes: never into the output, and never over a file that is not a report."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import Location, is_url, local_path
from streamq.errors import InputError
from streamq.reports.page import START

_CURE = "Give another file with --output."


def name_of(output: Folder) -> str:
    if isinstance(output, LocalFolder):
        return Path(os.path.normpath(output.locate())).name
    return Path(urlsplit(output.locate()).path).name or "streamq"


def destination(output: Folder, given: Location | None) -> Path:
    if given is None:
        is_local = isinstance(output, LocalFolder)
        beside = Path(os.path.normpath(output.locate())).parent if is_local else Path()
        given = beside / f"{name_of(output)}.report.html"
    if is_url(given):
        raise InputError(f"{given}: a report is written to this machine. {_CURE}")
    path = Path(os.path.realpath(local_path(given)))
    if isinstance(output, LocalFolder) and not output.is_named_as_file:
        inside = any(each.exists() and each.samefile(output.root) for each in path.parents)
        if inside:  # A later job there would refuse a file that it did not write.
            raise InputError(f"{path} lies inside the output, which must stay as it is. {_CURE}")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent}: no such folder. {_CURE}")
    if path.exists() and not _is_replaceable(path):
        raise InputError(f"{path} exists, and is not a report of streamq's. {_CURE}")
    return path


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(START)) in (b"", START.encode())


def write(path: Path, text: str) -> None:
    draft = path.with_name(f".streamq-report-{os.getpid()}")
    try:
        draft.write_bytes(text.encode())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. {_CURE}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
