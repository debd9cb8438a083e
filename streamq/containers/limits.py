"""Limits on what a file may claim, all far above real models. docs/limits.md lists them."""

import math

from streamq.containers.dtypes import Shape

MOST_TENSORS = 2**21  # In a file or a model, where each expert of a stack counts as one.
MOST_DIMENSIONS = 32
MOST_ELEMENTS = 2**48
LONGEST_NAME = 4096


def excess(count: int, limit: int, what: str) -> str | None:
    """As in "it has ...", or None within the limit."""
    return f"{count:,} {what}, over the limit of {limit:,}" if count > limit else None


def shape_excess(shape: Shape, most_dimensions: int = MOST_DIMENSIONS) -> str | None:
    if fault := excess(len(shape), most_dimensions, "dimensions"):
        return fault
    # An empty tensor takes no bytes, so nothing else bounds its other lengths.
    if (math.prod(shape) or math.prod(filter(None, shape))) > MOST_ELEMENTS:
        return f"the shape {list(shape)}, over the limit of {MOST_ELEMENTS:,} elements"
    return None
