"""Puts the page together. It has no script, and loads nothing."""

import heapq
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from streamq.engine.state.manifest import Manifest
from streamq.recipes.patterns import fold
from streamq.reports.entries import TensorSummary, grouped, total
from streamq.reports.maps import Maps
from streamq.reports.markup import Html, joined, note, percent, role_name, table, tag
from streamq.reports.spread import expert_spread
from streamq.sizes import format_size

# A file that starts like this is a report, which a later one may replace.
START = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="streamq report">
"""
_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""
_CAPTIONS = {
    "bits": "Scales count. The first column is outside the layers. Point at a cell for its codecs.",
    "error": "The error's norm over the weights' norm, in percent. A search trades some of it for "
    "the weights that matter most, so judge a model with streamq eval.",
    "experts": "Each expert's error against its layer's median. A box holds the middle half of the "
    "experts, and a line all of them.",
}
_WORST = 15
_OPEN_ROWS = 20


def page(name: str, manifest: Manifest, entries: list[TensorSummary]) -> str:
    header = _header(name, manifest, entries)
    return document(f"{name}: streamq report", header, *_sections(entries))


def document(title: str, *body: Html) -> str:
    style = (Path(__file__).parent / "style.css").read_text(encoding="utf-8")
    head = tag("title", title) + tag("style", Html(style))
    return f"{START}{_HEAD}{head}\n{tag('body', *body)}\n</html>\n"


def _header(name: str, manifest: Manifest, entries: list[TensorSummary]) -> Html:
    whole, settings = total(entries), manifest.settings
    quantized = sum(entry.weights for entry in entries if entry.error)
    origin = (
        manifest.hub.model if manifest.hub else None,
        manifest.family,
        f"{whole.weights:,} weights in {len(entries):,} tensors",
        f"--to {settings.to} --method {settings.method}",
        settings.imatrix and "with an imatrix",
    )
    facts = {
        "size": format_size(manifest.output_bytes),
        "bits per weight": f"{whole.bits:.3f}",
        "quantized": percent(quantized / max(1, whole.weights)),
        "relative error": percent(manifest.error.relative),
        "fallbacks": f"{sum(entry.is_fallback for entry in entries):,}",
    }
    figures = (tag("div", tag("dt", label), tag("dd", value)) for label, value in facts.items())
    summary = note(" · ".join(filter(None, origin)))
    return tag("header", tag("h1", name), summary, tag("dl", *figures))


def _sections(entries: list[TensorSummary]) -> Iterator[Html]:
    maps = Maps(entries)
    for key, title, content in (
        ("bits", "Bits per weight", maps.of_bits()),
        ("error", "Relative error", maps.of_error()),
        ("experts", "Spread over experts", expert_spread(entries)),
        ("size", "Size by role", _size_by_role(entries)),
        ("worst", "Worst tensors", _worst_tensors(entries)),
        ("fallbacks", "Fallbacks", _fallbacks(entries)),
    ):
        if content:
            caption = note(_CAPTIONS[key]) if key in _CAPTIONS else ""
            yield tag("section", tag("h2", title), caption, content, id=key)


def _size_by_role(entries: list[TensorSummary]) -> Html:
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


def _codecs(entries: list[TensorSummary]) -> str:
    counts = Counter(entry.codec for entry in entries).most_common()
    return ", ".join(f"{codec} ({count:,})" for codec, count in counts)


def _worst_tensors(entries: list[TensorSummary]) -> Html:
    """An expert counts as a tensor of its own, also within a stack."""

    def candidates() -> Iterator[tuple[float, int | None, TensorSummary]]:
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


def _fallbacks(entries: list[TensorSummary]) -> Html:
    groups = grouped((e for e in entries if e.is_fallback), lambda e: (e.codec, e.reason))
    rows = [
        (_names(own), f"{len(own):,}", format_size(total(own).size), codec, reason)
        for (codec, reason), own in groups.items()
    ]
    if not rows:
        return note("None.")
    return table(("Tensors", "Count", "Size", "Fell back to", "Why"), rows, (1, 2))


def _names(entries: list[TensorSummary]) -> Html:
    lines = [tag("div", tag("code", name)) for name in fold(entry.name for entry in entries)]
    if more := lines[_OPEN_ROWS:]:
        lines[_OPEN_ROWS:] = [tag("details", tag("summary", f"{len(more):,} more"), *more)]
    return joined(lines)
