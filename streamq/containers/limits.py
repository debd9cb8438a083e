"""How a damaged file is refused, and the limits on what a file may claim.

All are far above real models. docs/reference/limits.md lists them.
"""

import math
from typing import Any

import msgspec

from streamq.containers.dtypes import Shape
from streamq.errors import InputError

MOST_TENSORS = 2**21  # In a file or a model, where each expert of a stack counts as one.
MOST_DIMENSIONS = 32
MOST_ELEMENTS = 2**48
LONGEST_NAME = 4096
DEEPEST_JSON = 64
MOST_JSON_ITEMS = 2**22  # Twice those of Gemma's tokenizer. Each takes up to 100 bytes once parsed.
LFS_POINTER = b"version https://git-lfs"
# All that msgspec raises for JSON that is malformed, not UTF-8, or nested too deep.
JSON_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)


class BadFileError(InputError):
    """A file is damaged, or of another kind. The message gives the cause, without its name."""


def refuse_excess(subject: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise BadFileError(f"{subject} has {excess(count, limit, what)}")


def refuse_crowded_json(subject: str, text: bytes, limit: int = MOST_JSON_ITEMS) -> None:
    """Before parsing, which takes 30 times the text's size if that is a list of `{}`."""
    marks = sum(map(text.count, b",:[{"))  # One precedes each key and value.
    refuse_excess(subject, marks, limit, "keys and values")


def refuse_lfs_pointer(start: bytes, size: int) -> None:
    if start.startswith(LFS_POINTER):
        expected = start.partition(b"\nsize ")[2].strip()
        sizes = f": expected {int(expected):,} bytes, found {size:,}" if expected.isdigit() else ""
        raise BadFileError(f"it is a Git LFS pointer (run `git lfs pull`){sizes}")


def excess(count: int, limit: int, what: str) -> str | None:
    """As in "it has ...", or None within the limit."""
    return f"{count:,} {what}, over the limit of {limit:,}" if count > limit else None


def nesting(value: Any) -> int:
    """How many levels of lists and dicts, found without recursion."""
    depth, level = 0, [value] * (type(value) in (dict, list))
    while level:
        inner = (each.values() if type(each) is dict else each for each in level)
        level = [each for own in inner for each in own if type(each) in (dict, list)]
        depth += 1
    return depth


def shape_excess(shape: Shape, most_dimensions: int = MOST_DIMENSIONS) -> str | None:
    if fault := excess(len(shape), most_dimensions, "dimensions"):
        return fault
    # An empty tensor takes no bytes, so nothing else bounds its other lengths.
    if (math.prod(shape) or math.prod(filter(None, shape))) > MOST_ELEMENTS:
        return f"the shape {list(shape)}, over the limit of {MOST_ELEMENTS:,} elements"
    return None
