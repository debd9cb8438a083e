"""Name patterns: shell wildcards over whole parts of a dotted name, and sets of numbers.

A set is written as 0-3,7. In braces, it lets one name stand for thousands.
"""

import fnmatch
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from streamq.checkpoints.name_search import NameSearch
from streamq.recipes.recipe import BadRecipeError, Rule

_WILDCARD = re.compile(r"[*?]|\[.*\]")
_RUN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_BRACES = re.compile(r"\{([0-9][0-9, -]*)\}")
_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")
Record = TypeVar("Record")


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


def parse_numbers(text: str) -> list[range]:
    matches = [_RUN.fullmatch(run) for run in text.replace(" ", "").split(",")]
    runs = [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in matches]
    if not all(runs):
        raise BadRecipeError(f"{text!r:.60} is not a set of numbers. Write it as 0-3,7")
    return runs


def format_numbers(numbers: Iterable[int]) -> str:
    pairs = enumerate(sorted(set(numbers)))
    runs = [[n for _, n in run] for _, run in itertools.groupby(pairs, lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def count_names(name: str) -> int:
    return math.prod(sum(map(len, parse_numbers(text))) for text in _BRACES.findall(name))


def expand(name: str) -> Iterator[str]:
    choices: list[Iterable[str]] = [
        map(str, itertools.chain(*parse_numbers(part))) if place % 2 else [part]
        for place, part in enumerate(_BRACES.split(name))
    ]
    return map("".join, itertools.product(*choices))


def fold(names: Iterable[str]) -> tuple[str, ...]:
    """Few names that expand to exactly these."""
    by_template: dict[tuple[str, ...], set[tuple[int, ...]]] = defaultdict(set)
    for name in names:
        parts = _NUMBER.split(name, maxsplit=4)
        by_template[tuple(parts[::2])].add(tuple(map(int, parts[1::2])))
    return tuple(
        "".join(text + numbers for text, numbers in zip(template, (*box, ""), strict=True))
        for template, points in sorted(by_template.items())
        for box in _boxes(sorted(points))
    )


def without_sets(name: str) -> str:
    return _BRACES.sub("0", name)


def template_of(name: str) -> str:
    """What names that differ only in their numbers have in common."""
    return _NUMBER.sub("*", without_sets(name))


def _boxes(points: Sequence[tuple[int, ...]]) -> list[tuple[str, ...]]:
    if not points[0]:
        return [()]
    firsts: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for first, group in itertools.groupby(points, lambda point: point[0]):
        for rest in _boxes([point[1:] for point in group]):
            firsts[rest].append(first)
    return [
        (f"{{{format_numbers(numbers)}}}" if len(numbers) > 1 else str(numbers[0]), *rest)
        for rest, numbers in firsts.items()
    ]


def rules_from(
    records: Iterable[tuple[str, Record]], codec_of: Callable[[Record], str]
) -> tuple[Rule, ...]:
    """One rule for each codec. The order of the records does not matter."""
    codecs: dict[str, str] = {}
    for module, record in records:
        try:
            codec = codec_of(record)
        except BadRecipeError as error:
            raise BadRecipeError(f"{module:.200}: {error}") from None
        if codecs.setdefault(module, codec) != codec:
            raise BadRecipeError(
                f"it gives {module:.200} both {codecs[module]} and {codec}. Remove one"
            )
    modules: dict[str, list[str]] = defaultdict(list)
    for module, codec in codecs.items():
        modules[codec].append(module)
    return tuple(Rule(codec, tensors=fold(names)) for codec, names in sorted(modules.items()))
