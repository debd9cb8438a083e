"""Puts the page together. It has no script, and loads nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from streamq.engine.state.manifest import Manifest
from streamq.report import tables
from streamq.report.entries import Entry, total
from streamq.report.maps import Maps
from streamq.report.markup import Html, note, percent, tag
from streamq.report.spread import expert_spread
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


@dataclass(frozen=True)
class WrittenReport:
    """What `report` returns. Its fields are the keys of --json."""

    file: str
    tensors: int
    fallbacks: int


def page(name: str, manifest: Manifest, entries: list[Entry]) -> str:
    style = (Path(__file__).parent / "style.css").read_text(encoding="utf-8")
    body = tag("body", _header(name, manifest, entries), *_sections(entries))
    head = tag("title", f"{name}: streamq report") + tag("style", Html(style))
    return f"{START}{_HEAD}{head}\n{body}\n</html>\n"


def _header(name: str, manifest: Manifest, entries: list[Entry]) -> Html:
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


def _sections(entries: list[Entry]) -> Iterator[Html]:
    maps = Maps(entries)
    for key, title, content in (
        ("bits", "Bits per weight", maps.of_bits()),
        ("error", "Relative error", maps.of_error()),
        ("experts", "Spread over experts", expert_spread(entries)),
        ("size", "Size by role", tables.size_by_role(entries)),
        ("worst", "Worst tensors", tables.worst_tensors(entries)),
        ("fallbacks", "Fallbacks", tables.fallbacks(entries)),
    ):
        if content:
            caption = note(_CAPTIONS[key]) if key in _CAPTIONS else ""
            yield tag("section", tag("h2", title), caption, content, id=key)
