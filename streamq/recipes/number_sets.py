"""Sets of numbers written as 0-3,7. In braces, they let one name stand for thousands."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from streamq.recipes.recipe import BadRecipeError

_RUN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_BRACES = re.compile(r"\{([0-9][0-9, -]*)\}")
_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")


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
