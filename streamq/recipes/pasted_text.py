"""Recipes arrive copied from web pages and chats. This reads one, and takes the wrapping off."""

import codecs
import json
import os
import re
from pathlib import Path

from streamq.checkpoints.hand_written import TOML_STRING_OR_COMMENT
from streamq.containers.limits import LFS_POINTER
from streamq.recipes.limits import LARGEST_FILE, MOST_VALUES
from streamq.recipes.recipe import BadRecipeError
from streamq.sizes import MiB, format_size

_HEAD = 4096
_NOT_TEXT = "it is not text, but a binary file. Check the path, or save it as UTF-8"
_OTHER_FILES = {
    LFS_POINTER.decode(): "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    "<!doctype html": "a web page. Download the raw file",
    "<html": "a web page. Download the raw file",
    "{\\rtf": "rich text. Save it as plain text",
}
_TABLE_RULE = re.compile(r"\|[ :|-]*\|")
_ESCAPED = re.compile(r"\\([|*_])")
# Inside a string or a comment, these characters may be meant.
_TYPOGRAPHY = (
    rf"{TOML_STRING_OR_COMMENT}"
    r'|[\u201c-\u201e](?P<double>[^\u201c\u201d"\n]*+)[\u201c\u201d"]?'
    r"|[\u2018\u2019](?P<single>[^\u2018\u2019'\n]*+)[\u2018\u2019']?"
    r"|(?P<space>[\u2000-\u200a\u202f\u205f\u3000])"
    r"|(?P<line>[\x85\u2028\u2029])"
    r"|(?P<invisible>[\xad\u200b-\u200f\u2060\ufeff])"
)
_PLAIN_FORMS = {"double": '"{}"', "single": "'{}'", "space": " ", "line": "\n", "invisible": ""}

# errors="replace" would lose the curly quotes and no-break spaces of a file saved on Windows.
codecs.register_error(
    "streamq.cp1252",
    lambda e: (e.object[e.start :].decode("cp1252", "replace"), len(e.object)),  # type: ignore[union-attr]
)


def read_unwrapped(path: Path) -> str:
    """Lines keep their numbers. The file is read once, since it may be a pipe."""
    text = _decoded(_read(path))
    text = text.replace("\N{NO-BREAK SPACE}", " ").replace("\r\n", "\n").replace("\r", "\n")
    if max(text.count("\n"), sum(map(text.count, ",[{"))) > MOST_VALUES:
        raise BadRecipeError(f"it has over {MOST_VALUES:,} lines or values. Check the path")
    if not text.isascii():
        text = re.sub(_TYPOGRAPHY, _plain, text)
    if any(mark in text for mark in "|`~"):
        text = "\n".join(map(_unwrapped_line, text.split("\n")))
    start = text[:_HEAD].lstrip().lower()
    if other := next(filter(start.startswith, _OTHER_FILES), None):
        raise BadRecipeError(f"it is {_OTHER_FILES[other]}")
    if not text or text.isspace():
        raise BadRecipeError("it is empty. Check the path, or the command that makes it")
    return text


def _read(path: Path) -> bytearray:
    try:
        with path.open("rb") as file:
            data = bytearray(file.read(_HEAD))
            if "\0" in _decoded(data):
                raise BadRecipeError(_NOT_TEXT)
            size = os.fstat(file.fileno()).st_size
            while max(size, len(data)) <= LARGEST_FILE:
                if not (more := file.read(MiB)):
                    return data
                data += more
    except IsADirectoryError:
        raise BadRecipeError("it is a folder. Give the file itself") from None
    except OSError as error:
        raise BadRecipeError(f"{error.strerror}. Give a file that can be read") from None
    raise BadRecipeError(f"it is larger than {format_size(LARGEST_FILE)}. Check the path")


def _decoded(data: bytearray) -> str:
    return data.decode(json.detect_encoding(data), "streamq.cp1252")


def _plain(found: re.Match[str]) -> str:
    kind = found.lastgroup
    return _PLAIN_FORMS[kind].format(found[kind]) if kind else found[0]


def _unwrapped_line(line: str) -> str:
    bare = line.strip()
    if bare.startswith(("```", "~~~")) or _TABLE_RULE.fullmatch(bare):
        return ""
    if len(bare) > 1 and bare[0] == bare[-1] == "|":
        line = bare = _ESCAPED.sub(r"\1", bare[1:].rstrip(" \t|").lstrip())
    return bare[1:-1] if bare.count("`") == 2 and bare[0] == bare[-1] == "`" else line
