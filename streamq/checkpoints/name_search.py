"""Holds strangers' regexes against tensor names, within a bound on time.

They are written for `re`, which cannot be interrupted, so they run in `regex`, which has a timeout.
Time is the CPU time of this thread, so a loaded or paused machine uses up none of it.
"""

import functools
import math
import re
import time
import warnings
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from streamq.errors import InputError

LONGEST_REGEX = 100_000
LARGEST_REGEX = 200_000  # In items, with its repeats and ranges written out.
MOST_GROUPS = 5000  # With many more, `regex` overruns its timeout.
PATTERN_SECONDS = 2.0
TOTAL_SECONDS = 60.0
MOST_MATCHES = 10_000_000
_SECONDS_A_NAME = 100e-6  # What a pattern earns back. Real ones take about a twentieth of it.
_TOKEN = re.compile(
    r"(?P<repeat>[*+?]|\{(?:[0-9]+|[0-9]*,[0-9]*)\})[+?]?"
    r"|\[\^?\]?(?:\\.|[^\]\\])*+\]?|\\N\{[^{}]*\}|\\[xuU0-9][0-9a-fA-F]*|\\\w|[()|.^$]"
    r"|\\?(?P<literal>.)",
    re.DOTALL,
)
_LEAST_COUNT = re.compile(r"\{([0-9]+)|\+")
_WIDE_RANGE = re.compile(r"-(?:[^\0-\xff]|\\[uUN])")
# `regex` has meanings for {e} and [[:alpha:]], which `re` takes as they stand.
_OTHER_SYNTAX = re.compile(r"\\N\{[^{}]*\}|\\.|\{(?:[0-9]+|[0-9]*,[0-9]*)\}|(\{|(?<=\[):)", re.S)


class BadRegexError(InputError):
    def __init__(self, text: str, problem: str, cure: str = "Mend or remove it") -> None:
        self.cause = f"{text!r:.200} {problem}"
        super().__init__(f"{self.cause}. {cure}.")


class CheckedRegex(NamedTuple):
    literal: str  # Whatever it matches holds this. Testing for it is a hundred times quicker.
    size: int


@functools.lru_cache(maxsize=1024)
def check_regex(text: str) -> CheckedRegex:
    """Compiling has no timeout, and `regex` writes out each repeat, so the size is bounded."""
    if len(text) > LONGEST_REGEX:
        raise BadRegexError(text, f"is longer than {LONGEST_REGEX:,} characters", "Split it")
    try:
        found = _scan(text)
        if found.size + 4096 * len(_WIDE_RANGE.findall(text)) > LARGEST_REGEX:
            raise BadRegexError(text, f"repeats or spans over {LARGEST_REGEX:,} items")
        with warnings.catch_warnings(action="ignore"):  # Of what later Pythons may read otherwise.
            groups = re.compile(text).groups
    except RecursionError:
        raise BadRegexError(text, "nests its groups too deeply") from None
    except (re.error, OverflowError, ValueError) as error:
        raise BadRegexError(text, f"is not a regular expression ({error!s:.200})") from None
    if groups > MOST_GROUPS:
        raise _too_intricate(text)
    return found


def _too_intricate(text: str) -> BadRegexError:
    return BadRegexError(text, "is too intricate to match in a bounded time", "Split it")


def _copies(repeats: str) -> int:
    counts = (int(count or 1) + 1 for count in _LEAST_COUNT.findall(repeats))
    return math.prod(min(count, LARGEST_REGEX + 1) for count in counts)


def _scan(text: str) -> CheckedRegex:
    if re.search(r"\(\?(#|[a-z]*x)", text):  # A bracket may be in a comment, so assume the worst.
        return CheckedRegex("", len(text) * _copies(text))
    sizes, last = [0], 0  # Of the open groups, and of what a repeat would copy.
    plain = [""]  # The characters outside all groups, with a line end for anything else.
    for token in _TOKEN.finditer(text):
        if token["repeat"]:
            plain[-1] = "\n"
            sizes[-1] += last * (_copies(token["repeat"]) - 1)
            last = 0
        elif token[0] == "(":
            sizes.append(0)
        else:
            last = 1 + sizes.pop() if token[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
            if len(sizes) == 1:
                plain.append("|" if token[0] == "|" else token["literal"] or "\n")
    has_choice = "|" in plain or re.match(r"(\(\?[a-z]+\))*\(\?[a-z]*i", text)
    return CheckedRegex("" if has_choice else max("".join(plain).split("\n"), key=len), sum(sizes))


class NameSearch:
    """One for each pass over a model. Its limits cover all that it is asked."""

    def __init__(self) -> None:
        self._regexes: dict[str, CheckedRegex] = {}
        self._compiled: dict[str, Any] = {}
        self._overdrawn: dict[str, float] = {}
        self._clock, self._seconds, self._matches, self._items = time.thread_time(), 0.0, 0, 0

    def filter(self, text: str, names: Iterable[str], from_start: bool = False) -> list[str]:
        """As `re.search` chooses, or with `from_start`, as `re.match` does."""
        literal = self._checked(text).literal
        candidates = [name for name in names if literal in name]
        pattern = self._compile(text) if candidates else None
        self.account()
        return [name for name in candidates if self._match(pattern, text, name, from_start)]

    def first(self, texts: Collection[str], name: str, from_start: bool = False) -> str | None:
        self.account()
        likely = (text for text in texts if self._checked(text).literal in name)
        return next((text for text in likely if self.filter(text, [name], from_start)), None)

    def account(self, matches: int = 0) -> float:
        """Counts the time since the last call, and returns it. Long loops over rules call it."""
        now = time.thread_time()
        # A virtual machine's pause may show as CPU time, so no one stretch decides a refusal.
        spent = min(now - self._clock, PATTERN_SECONDS / 2)
        self._clock = now
        self._seconds += spent
        self._matches += matches
        if self._seconds > TOTAL_SECONDS or self._matches > MOST_MATCHES:
            raise InputError(
                f"The rules and patterns take over {TOTAL_SECONDS:.0f} s of CPU time, or match "
                f"over {MOST_MATCHES:,} times. Use fewer and simpler patterns, or whole names."
            )
        return spent

    def _checked(self, text: str) -> CheckedRegex:
        if text not in self._regexes:
            self._regexes[text] = check_regex(text)
            self.account()
        return self._regexes[text]

    def _compile(self, text: str) -> Any:
        if text not in self._compiled:
            import regex

            if self._items > LARGEST_REGEX:  # Each item holds memory.
                self._compiled, self._items = {}, 0
            self._items += self._checked(text).size
            same = _OTHER_SYNTAX.sub(lambda found: "\\" * bool(found[1]) + found[0], text)
            try:
                self._compiled[text] = regex.compile(same, regex.VERSION0, cache_pattern=False)
            except (regex.error, RecursionError):
                raise _too_intricate(text) from None
        return self._compiled[text]

    def _match(self, pattern: Any, text: str, name: str, from_start: bool) -> bool:
        matches = pattern.match if from_start else pattern.search
        while True:
            try:
                return bool(matches(name, timeout=PATTERN_SECONDS / 8, concurrent=False))
            except TimeoutError:
                continue  # Its clock also counts the other threads, so ours decides.
            finally:
                self._charge(text)

    def _charge(self, text: str) -> None:
        owed = self._overdrawn.get(text, 0) + self.account() - _SECONDS_A_NAME
        self._overdrawn[text] = max(owed, 0)
        if owed > PATTERN_SECONDS:
            raise BadRegexError(
                text,
                f"takes over {PATTERN_SECONDS:g} s to match the tensors' names",
                "Write it with no repeat inside another, and with fewer .*",
            )
