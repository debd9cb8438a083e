"""The errors that users see. Each message names the file, the cause and the cure."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class StreamqError(Exception):
    """The work failed: an I/O error, a full disk, a lost cluster."""

    exit_code = 1


class InputError(StreamqError):
    """The source, the output location or an option cannot be used."""

    exit_code = 2


def bulleted(items: Sequence[str], most: int = 20) -> str:
    lines = [f"\n  - {item}" for item in items[:most]]
    if len(items) > most:
        lines.append(f"\n  - and {len(items) - most:,} more")
    return "".join(lines) + "\n"


@contextmanager
def explained_os_errors(place: str) -> Iterator[None]:
    """Turn an OSError into advice; `place` stands in where the error names no file."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space" if full else "Mend that"
        raise StreamqError(
            f"{error.filename or place}: {error.strerror or error}. "
            f"{cure}, then run the same command again; finished work is kept."
        ) from error
