"""Compiles a stranger's regex, and bounds from its syntax how long `re` can take over it."""

import functools
import importlib
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamq.errors import InputError

LONGEST_REGEX = 100_000
LARGEST_REGEX = 200_000  # In items, with its repeats and ranges written out.
_NAME_LENGTHS = (64, 96, 256)
_ONE_STEP = ("LITERAL", "NOT_LITERAL", "ANY", "AT")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")
_COUNTLESS = 1e30
# Only re's own parser says what re will do. An item that is not known here counts as unbounded.
_PARSER = importlib.import_module("re._parser")


class BadRegexError(InputError):
    def __init__(self, text: str, problem: str, cure: str = "Mend or remove it") -> None:
        self.cause = f"{text!r:.200} {problem}"
        super().__init__(f"{self.cause}. {cure}.")


class Regex(NamedTuple):
    compiled: re.Pattern[str]
    literal: str  # Whatever it matches holds this.
    steps: dict[int, float]  # The most that one `match` takes, by the length of the name.

    def most_steps(self, length: int) -> float:
        return next((steps for most, steps in self.steps.items() if length <= most), math.inf)


class _Cost(NamedTuple):
    ways: float  # In which an item can match at one place. What follows is tried after each.
    steps: float  # To try them all.


@functools.lru_cache(maxsize=1024)
def compile_regex(text: str) -> Regex:
    if len(text) > LONGEST_REGEX:
        raise BadRegexError(text, f"is longer than {LONGEST_REGEX:,} characters", "Split it")
    try:
        with warnings.catch_warnings(action="ignore"):  # Of what later Pythons may read otherwise.
            tree = _PARSER.parse(text)
            if _size(tree) > LARGEST_REGEX:
                raise BadRegexError(text, f"repeats or spans over {LARGEST_REGEX:,} items")
            compiled = re.compile(text)
        literal = "" if compiled.flags & re.IGNORECASE else max(_literals(tree), key=len)
        saving = 1 + compiled.groups // 16  # Each step back restores every group.
        return Regex(compiled, literal, {n: _cost(tree, n).steps * saving for n in _NAME_LENGTHS})
    except RecursionError:
        raise BadRegexError(text, "nests its groups too deeply") from None
    except (re.error, OverflowError, ValueError) as error:
        raise BadRegexError(text, f"is not a regular expression ({error!s:.200})") from None


def _parts(value: Any) -> Iterator[Any]:
    """The sequences of items directly within an item."""
    if isinstance(value, _PARSER.SubPattern):
        yield value
    elif isinstance(value, tuple | list):
        yield from (part for each in value for part in _parts(each))


def _size(items: Any) -> int:
    total = 0
    for kind, value in items.data:
        if kind.name == "IN":
            total += sum(1 + (v[1] - v[0]) // 16 if k.name == "RANGE" else 1 for k, v in value)
        elif kind.name in _ONE_STEP:
            total += 1
        else:
            copies = value[0] + 1 if kind.name in _REPEATS else 1
            total += copies * (1 + sum(map(_size, _parts(value))))
    return total


def _literals(items: Any) -> Iterator[str]:
    run: list[str] = []
    for kind, value in items.data:
        if kind.name == "LITERAL":
            run.append(chr(value))
        else:
            yield "".join(run)
            run = []
    yield "".join(run)


def _cost(items: Any, length: int) -> _Cost:
    ways = steps = 1.0
    for kind, value in items.data:
        if kind.name in _ONE_STEP:
            steps += ways
        else:
            own = _item_cost(kind.name, value, length)
            ways, steps = min(ways * own.ways, _COUNTLESS), steps + ways * own.steps
    return _Cost(ways, min(steps, _COUNTLESS))


def _item_cost(kind: str, value: Any, length: int) -> _Cost:
    if kind == "IN":
        return _Cost(1, len(value))
    parts = list(_parts(value))
    costs = [_cost(part, length) for part in parts]
    ways, steps = sum(cost.ways for cost in costs), sum(cost.steps for cost in costs)
    if kind == "BRANCH":
        words = {tuple(p.data) for p in parts if all(k.name == "LITERAL" for k, _ in p.data)}
        # Of different words with one length, only one can match.
        return _Cost(len(set(map(len, words))) if len(words) == len(parts) else ways, steps)
    if kind == "SUBPATTERN":
        return _Cost(ways, steps)
    if kind in ("ATOMIC_GROUP", "ASSERT", "ASSERT_NOT"):
        return _Cost(1, steps + ways)
    if kind in _REPEATS:
        rounds = min(value[1], value[0] + length + 1)  # One round may match nothing.
        if ways > 1 and rounds * math.log(ways) > math.log(_COUNTLESS):
            return _Cost(_COUNTLESS, _COUNTLESS)
        ends = rounds + 1 if ways == 1 else (ways ** (rounds + 1) - 1) / (ways - 1)
        return _Cost(ends, steps * (ends - ways**rounds) + 1)
    return _Cost(_COUNTLESS, _COUNTLESS)
