"""Limits on what a file may claim, far above real models. docs/reference/limits.md lists them."""

import math
from typing import Any

import msgspec

from streamq.containers.dtypes import Shape

MOST_TENSORS = 2**21  # In a file or a model, where each expert of a stack counts as one.
MOST_DIMENSIONS = 32
MOST_ELEMENTS = 2**48
LONGEST_NAME = 4096
DEEPEST_JSON = 64
# All that msgspec raises for JSON that is malformed, not UTF-8, or nested too deep.
JSON_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)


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
