"""Name patterns: shell wildcards over whole parts of a dotted name. None can take long to match."""

import fnmatch
import re
from collections.abc import Iterable

from streamq.recipes.number_sets import expand

MOST_PATTERNS = 10_000
_NOT_LITERAL = re.compile(r"[*?]|\[.*\]|\{.*\}")


def names_matching(pattern: str, names: Iterable[str]) -> list[str]:
    """`layers.1` matches model.layers.1.mlp.up_proj.weight, and nothing in layer 12."""
    forms = [fnmatch.translate(f"*.{each.strip('.')}.*") for each in expand(pattern)]
    matches = re.compile("|".join(forms)).match
    literal = max(_NOT_LITERAL.split(pattern.strip(".")), key=len)  # A far quicker first test.
    return [name for name in names if literal in name and matches(f".{name}.")]
