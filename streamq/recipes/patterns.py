"""Name patterns: shell wildcards over whole parts of a dotted name."""

import fnmatch
import re
from collections.abc import Collection

from streamq.checkpoints.name_search import NameSearch
from streamq.recipes.number_sets import expand

_WILDCARD = re.compile(r"[*?]|\[.*\]")


def names_matching(pattern: str, names: Collection[str], search: NameSearch) -> list[str]:
    """`layers.1` matches model.layers.1.mlp.up_proj.weight, and nothing in layer 12."""
    found: dict[str, None] = {}
    for each in (each.strip(".") for each in expand(pattern)):
        literal = max(_WILDCARD.split(each), key=len)  # A far quicker first test.
        if likely := [f".{name}." for name in names if literal in name]:
            # It never backtracks over a *, so it needs no timeout.
            matched = filter(re.compile(fnmatch.translate(f"*.{each}.*")).match, likely)
            found |= dict.fromkeys(name[1:-1] for name in matched)
        search.account()
    return list(found)
