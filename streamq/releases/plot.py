"""KL divergence against download size, as an SVG that stands alone or inside a page."""

import math
import unicodedata
from collections.abc import Iterator
from itertools import accumulate

from streamq.releases import evidence
from streamq.releases.labels import Box, Point, placed
from streamq.releases.listing import Listing
from streamq.reports.markup import Html, printable, tag

PLOT = "quality.svg"

_WIDTH, _HEIGHT = 760, 440
_FRAME = Box(76, 44, 740, 388)
_LETTER = 7.3  # The width of one in a monospace font of 12 pixels.
_LONGEST = 26  # In letters. The whole label is its point's tooltip.
_ZERO_BAND = 40  # A log axis has no 0, so that gets a row below it.
_COLOURS = {
    "gguf": "#2f81d6",
    "mlx": "#dd7a10",
    "compressed-tensors": "#179c72",
    "jang": "#cf5597",
    "auto-round": "#9068dd",
    "bf16": "#a39310",
}
_OTHER_COLOUR = "#808a95"
# It has its own paper, because a page's theme need not be the one that an image is told of.
_STYLE = Html(
    ".quality{--paper:#fff;--ink:#1c2128;--soft:#59636e;--line:#e3e7eb}"
    "@media(prefers-color-scheme:dark){"
    ".quality{--paper:#14181d;--ink:#e3e8ee;--soft:#9aa4af;--line:#2b323a}}"
    ".quality rect{fill:var(--paper,#fff)}"
    ".quality circle{stroke:var(--paper,#fff)}"
    ".quality line{stroke:var(--line,#e3e7eb)}"
    ".quality .leader{stroke:var(--soft,#59636e)}"
    ".quality text{font:12px system-ui,sans-serif;fill:var(--soft,#59636e)}"
    ".quality .label{font-family:ui-monospace,Menlo,monospace;fill:var(--ink,#1c2128);"
    "white-space:pre;paint-order:stroke;stroke:var(--paper,#fff);stroke-width:3px}"
)


def plot(listing: Listing) -> str | None:
    """None if nothing was scored."""
    scored = [
        (output, value)
        for output in evidence.by_size(listing)
        if (value := evidence.divergence(listing, output)) is not None
    ]
    if not scored:
        return None
    outputs = [output for output, _ in scored]
    xs, size_axis = _size_axis([output.download_bytes for output in outputs])
    ys, divergence_axis = _divergence_axis([value for _, value in scored])
    points = list(zip(xs, ys, strict=True))
    labels = [_shortened(output.label) for output in outputs]
    boxes = placed(points, [_letters(label) * _LETTER + 2 for label in labels], _FRAME)
    return tag(
        "svg",
        tag("title", f"{listing.name}: KL divergence against download size"),
        tag("style", _STYLE),
        tag("rect", width=_WIDTH, height=_HEIGHT, rx=6),
        *size_axis,
        *divergence_axis,
        *_legend([output.target for output in outputs]),
        *map(_leader, points, boxes),
        *(_dot(p, o.target, tag("title", o.label)) for p, o in zip(points, outputs, strict=True)),
        *(
            _text(label, box.left + 1, box.bottom - 4, class_="label")
            for label, box in zip(labels, boxes, strict=True)
        ),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        width=_WIDTH,
        height=_HEIGHT,
        role="img",
        class_="quality",
    )


def _size_axis(sizes: list[int]) -> tuple[list[float], list[Html]]:
    power = min(4, max(0, (max(sizes).bit_length() - 1) // 10))
    values = [size / 1024.0**power for size in sizes]
    margin = max((max(values) - min(values)) * 0.12, max(values) * 0.02) or 1
    low, high = max(0, min(values) - margin), max(values) + margin
    decade = 10.0 ** math.floor(math.log10((high - low) / 8))
    step = next(decade * m for m in (1, 2, 5, 10, 20) if (high - low) / (decade * m) <= 8)

    def x(value: float) -> float:
        return _FRAME.left + (value - low) / (high - low) * (_FRAME.right - _FRAME.left)

    name = f"Download size ({('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]})"
    marks = [_text(name, x((low + high) / 2), _HEIGHT - 12, text_anchor="middle")]
    for count in range(math.ceil(low / step), math.floor(high / step) + 1):
        at = x(count * step)
        marks.append(_line((at, _FRAME.top), (at, _FRAME.bottom)))
        marks.append(_text(f"{count * step:g}", at, _FRAME.bottom + 17, text_anchor="middle"))
    return list(map(x, values)), marks


def _divergence_axis(values: list[float]) -> tuple[list[float], list[Html]]:
    logs = [math.log10(value) for value in values if value]
    bottom = _FRAME.bottom - (_ZERO_BAND if 0 in values else 0)
    low, high = min(logs, default=0), max(logs, default=0)
    margin = max((high - low) * 0.07, (1 - (high - low)) / 2)
    low, high = low - margin, high + margin

    def y(value: float) -> float:
        if not value:
            return _FRAME.bottom - 12
        return bottom - (math.log10(value) - low) / (high - low) * (bottom - _FRAME.top)

    powers = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low) / 10))
    ticks = [float(f"{m}e{p}") for p in powers for m in ((1, 2, 5) if high - low < 4 else (1,))]
    ticks = [tick for tick in ticks if logs and tick and low <= math.log10(tick) <= high]
    name, middle = "KL divergence (log scale, lower is better)", (_FRAME.top + _FRAME.bottom) / 2
    marks = [_text(name, -middle, 18, text_anchor="middle", transform="rotate(-90)")]
    for tick in ticks + [0.0] * (0 in values):
        at, dashes = y(tick), None if tick else "4 4"
        marks.append(_line((_FRAME.left, at), (_FRAME.right, at), stroke_dasharray=dashes))
        marks.append(_text(f"{tick:g}", _FRAME.left - 6, at + 4, text_anchor="end"))
    return list(map(y, values)), marks


def _legend(targets: list[str]) -> Iterator[Html]:
    left = _FRAME.left
    for target in dict.fromkeys(targets):
        name = _shortened(evidence.format_name(target))
        yield _dot((left + 5, 22), target)
        yield _text(name, left + 15, 26)
        left += _letters(name) * _LETTER + 34


def _letters(text: str) -> int:
    """Outside ASCII, another font may step in with wider letters."""
    return sum(1 if c.isascii() else 0 if unicodedata.combining(c) else 2 for c in text)


def _shortened(label: str) -> str:
    label = printable(label)
    if _letters(label) <= _LONGEST:
        return label
    return label[: sum(width <= _LONGEST - 2 for width in accumulate(map(_letters, label)))] + "…"


def _leader(point: Point, box: Box) -> str:
    return _line(point, box.nearest(point), class_="leader") if box.distance(point) > 10 else ""


def _dot(point: Point, target: str, *children: Html) -> Html:
    colour = _COLOURS.get(target, _OTHER_COLOUR)
    return tag("circle", *children, cx=f"{point[0]:.1f}", cy=f"{point[1]:.1f}", r=5.5, fill=colour)


def _line(start: Point, end: Point, **attributes: object) -> Html:
    x1, y1, x2, y2 = (f"{each:.1f}" for each in (*start, *end))
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, **attributes)


def _text(text: str, x: float, y: float, **attributes: object) -> Html:
    return tag("text", text, x=f"{x:.1f}", y=f"{y:.1f}", **attributes)
