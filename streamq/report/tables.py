"""The page's lists: size by role, the worst tensors, and the fallbacks."""

import heapq
from collections import Counter
from collections.abc import Iterator

from streamq.recipes.number_sets import fold
from streamq.report.entries import Entry, grouped, total
from streamq.report.markup import Html, joined, note, percent, role_name, table, tag
from streamq.sizes import format_size

_WORST = 15
_OPEN_ROWS = 20


def size_by_role(entries: list[Entry]) -> Html:
    groups = grouped(entries, lambda entry: entry.role)
    sums = {role: total(own) for role, own in groups.items()}
    sizes = [own.size for own in sums.values()]
    whole, largest = max(1, sum(sizes)), max([1, *sizes])
    rows = (
        (
            role_name(role),
            tag("div", class_="bar", style=f"width:{own.size / largest:.1%}"),
            format_size(own.size),
            f"{own.size / whole:.1%}",
            f"{own.bits:.2f}",
            percent(own.error),
            _codecs(groups[role]),
        )
        for role, own in sorted(sums.items(), key=lambda item: -item[1].size)
    )
    return table(("Role", "", "Size", "Share", "Bits", "Error", "Codecs"), rows, (2, 3, 4, 5))


def _codecs(entries: list[Entry]) -> str:
    counts = Counter(entry.codec for entry in entries).most_common()
    return ", ".join(f"{codec} ({count:,})" for codec, count in counts)


def worst_tensors(entries: list[Entry]) -> Html:
    """An expert counts as a tensor of its own, also within a stack."""

    def candidates() -> Iterator[tuple[float, int | None, Entry]]:
        for entry in entries:
            if len(entry.experts) > 1:
                yield from ((error, expert, entry) for expert, error in entry.experts.items())
            elif entry.error:
                yield entry.error.relative, None, entry

    worst = heapq.nlargest(_WORST, candidates(), key=lambda each: each[0])
    rows = [
        (
            joined([tag("code", entry.name), "" if expert is None else f", expert {expert}"]),
            percent(error),
            entry.codec,
            entry.reason,
        )
        for error, expert, entry in worst
        if error
    ]
    if not rows:
        return note("No tensor lost anything to quantization.")
    return table(("Tensor", "Error", "Codec", "Why this codec"), rows, (1,))


def fallbacks(entries: list[Entry]) -> Html:
    groups = grouped((e for e in entries if e.is_fallback), lambda e: (e.codec, e.reason))
    rows = [
        (_names(own), f"{len(own):,}", format_size(total(own).size), codec, reason)
        for (codec, reason), own in groups.items()
    ]
    if not rows:
        return note("None.")
    return table(("Tensors", "Count", "Size", "Fell back to", "Why"), rows, (1, 2))


def _names(entries: list[Entry]) -> Html:
    lines = [tag("div", tag("code", name)) for name in fold(entry.name for entry in entries)]
    if more := lines[_OPEN_ROWS:]:
        lines[_OPEN_ROWS:] = [tag("details", tag("summary", f"{len(more):,} more"), *more)]
    return joined(lines)
