"""Markdown in which a stranger's text stays text."""

import re
from collections.abc import Iterable, Sequence

from streamq.reports.markup import printable

_ACTIVE = re.compile(
    r"""[\\`*\[\]<>&|~$\#{}@]
    | (?<![^\W_])_ | _(?![^\W_])           # Inside a word, as in Q4_K_M, it is inert.
    | :(?=\S) | (?<=www)\.                 # Bare addresses become links, and :names: emoji.
    | ^[-+=\ ] | ^\d(?=\d*[.)](?:\ |$))    # These would start a block.
    | [\ !]$""",
    re.VERBOSE | re.IGNORECASE,
)


def literal(text: str) -> str:
    """By character references, since to the Hub two backslashes and a bracket start a formula."""
    return _ACTIVE.sub(lambda match: f"&#{ord(match[0])};", printable(text))


def link(text: str, address: str | None) -> str:
    """The address is percent-encoded already."""
    return f"[{literal(text)}]({address})" if address else literal(text)


def fenced(language: str, lines: Iterable[str]) -> str:
    code = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[int]) -> str:
    """The cells are Markdown."""
    rule = ["--:" if column in numbers else "---" for column in range(len(heading))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heading, rule, *rows))
