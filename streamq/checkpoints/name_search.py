"""Holds strangers' regexes against tensor names, within a bound on time.

`re` cannot be interrupted from a thread, so it only gets as much at once as is sure to end soon.
The rest goes to the `regex` package, which has a timeout but is slower. Time is the CPU time of
this thread, so a loaded or paused machine uses up none of it.
"""

import functools
import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from streamq.checkpoints.regexes import BadRegexError, Regex, compile_regex
from streamq.errors import InputError

PATTERN_SECONDS = 2.0
TOTAL_SECONDS = 60.0
MOST_MATCHES = 10_000_000
_SECONDS_A_NAME = 100e-6  # What a pattern earns back. Real ones take about a hundredth of it.
_STEPS_AT_ONCE = 3e7  # A fraction of a second, at the very worst.
_MOST_GROUPS = 1000  # With many thousands, `regex` overruns its timeout.
# `regex` has meanings for {e} and [[:alpha:]], which `re` takes as they stand.
_OTHER_SYNTAX = re.compile(r"\\N\{[^{}]*\}|\\.|\{(?:[0-9]+|[0-9]*,[0-9]*)\}|(\{|(?<=\[):)", re.S)


class NameSearch:
    """One for each pass over a model. Its limits cover all that it is asked."""

    def __init__(self) -> None:
        self._regexes: dict[str, Regex] = {}
        self._overdrawn: dict[str, float] = {}
        self._clock, self._seconds, self._matches = time.thread_time(), 0.0, 0

    def filter(self, text: str, names: Iterable[str], from_start: bool = False) -> list[str]:
        """As `re.search` chooses, or with `from_start`, as `re.match` does."""
        regex = self._regex(text)
        literal = regex.literal
        candidates = [name for name in names if literal in name]
        self.account()
        longest = max(map(len, candidates), default=0)
        steps = regex.most_steps(longest) * (1 if from_start else longest + 1)
        if steps > _STEPS_AT_ONCE:
            return [name for name in candidates if self._under_timeout(text, name, from_start)]
        matches = regex.compiled.match if from_start else regex.compiled.search
        found: list[str] = []
        at_once = int(_STEPS_AT_ONCE // steps)
        for start in range(0, len(candidates), at_once):
            batch = candidates[start : start + at_once]
            found += filter(matches, batch)
            self._charge(text, len(batch))
        return found

    def first(self, texts: Collection[str], name: str, from_start: bool = False) -> str | None:
        self.account()
        likely = (text for text in texts if self._regex(text).literal in name)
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

    def _regex(self, text: str) -> Regex:
        if text not in self._regexes:
            self._regexes[text] = compile_regex(text)
            self.account()
        return self._regexes[text]

    def _charge(self, text: str, names: int) -> None:
        owed = self._overdrawn.get(text, 0) + self.account() - names * _SECONDS_A_NAME
        self._overdrawn[text] = max(owed, 0)
        if owed > PATTERN_SECONDS:
            raise BadRegexError(
                text,
                f"takes over {PATTERN_SECONDS:g} s to match the tensors' names",
                "Write it with no repeat inside another, and with fewer .*",
            )

    def _under_timeout(self, text: str, name: str, from_start: bool) -> bool:
        pattern = _interruptible(text)
        matches = pattern.match if from_start else pattern.search
        while True:
            try:
                return bool(matches(name, timeout=PATTERN_SECONDS / 8, concurrent=False))
            except TimeoutError:
                continue  # Its clock also counts the other threads, so ours decides.
            finally:
                self._charge(text, 1)


@functools.lru_cache(maxsize=16)
def _interruptible(text: str) -> Any:
    import regex

    same = _OTHER_SYNTAX.sub(lambda found: rf"\{found[1]}" if found[1] else found[0], text)
    if compile_regex(text).compiled.groups <= _MOST_GROUPS:
        with suppress(regex.error, RecursionError):
            return regex.compile(same, regex.VERSION0, cache_pattern=False)
    raise BadRegexError(text, "is too intricate to match in a bounded time", "Split it")
