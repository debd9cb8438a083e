"""The errors that users see. Each message names the file, the cause and the cure."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

# Stands for a line break of our own in a message. It is random, so that no name can hold it.
NEW_LINE = f"<{os.urandom(8).hex()}>"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def printable(line: str) -> str:
    """Names come from strangers' files, so none may start a line or act as a control code."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


class _Escaped(str):
    """A finished message. Its type survives pickling, so a worker's error keeps its lines."""


class StreamqError(Exception):
    """The work failed: an I/O error, a full disk, a lost cluster."""

    exit_code = 1

    def __init__(self, *args: object) -> None:
        if args and type(message := args[0]) is str:
            args = (_Escaped(printable(message).replace(NEW_LINE, "\n")), *args[1:])
        super().__init__(*args)


class InputError(StreamqError):
    """The source, the output location or an option cannot be used."""

    exit_code = 2

    def about(self, subject: str) -> "InputError":
        """The same error, for one of several things that a command makes."""
        self.args = (_Escaped(f"{printable(subject)}: {self}"),)
        return self


def bulleted(items: Sequence[str], most: int = 20) -> str:
    """Only for the message of a `StreamqError`."""
    lines = [f"{NEW_LINE}  - {item}" for item in items[:most]]
    if len(items) > most:
        lines.append(f"{NEW_LINE}  - and {len(items) - most:,} more")
    return "".join(lines) + NEW_LINE


def os_failure(
    error: OSError, place: str, is_kept: bool = False, setting: str | None = None
) -> StreamqError:
    """`place` stands in where the error names no file, and the variable `setting` chose it."""
    file, cause = str(error.filename or place), error.strerror or error
    cure = "Mend that"
    if error.errno in _NO_ROOM:
        # Which of a job's files met the end of the disk is chance.
        file = place if place and file.startswith(f"{place}/") else file
        cure = "Free some space on that disk"
    elif error.errno == errno.EFBIG:
        cure = "Use a file system that takes larger files, or raise `ulimit -f`"
    if setting:
        cure += f", or set {setting} to another folder"
    return StreamqError(
        f"{file}: " * bool(file)
        + f"{cause}. {cure}, then run the same command again{'; finished work is kept' * is_kept}."
    )


@contextmanager
def explained_os_errors(
    place: str, is_kept: Callable[[], bool] = bool, setting: str | None = None
) -> Iterator[None]:
    """Turn an OSError into advice. `is_kept` tells whether the failed run left work to resume."""
    try:
        yield
    except OSError as error:
        try:
            has_work = is_kept()
        except (OSError, StreamqError):
            has_work = False
        raise os_failure(error, place, has_work, setting) from error
