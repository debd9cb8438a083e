"""Two maps with a cell for each role in each layer: its bits, and its error."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from streamq.models.roles import Role
from streamq.recipes.uniform import is_never_a_matrix
from streamq.reports.entries import Layer, TensorSummary, Totals, grouped, total
from streamq.reports.markup import Html, layer_name, note, percent, role_name, tag
from streamq.sizes import format_size

_Colour = tuple[int, int, int]
_BLUES = ((232, 241, 250), (110, 165, 215), (12, 52, 110))
_REDS = ((254, 240, 217), (244, 150, 85), (140, 20, 25))
_MOST_LABELLED_LAYERS = 36
_LEGEND_STEPS = 6


class _Scale(NamedTuple):
    """Logarithmic. It spans a factor of 2 at least, so that a uniform model looks uniform."""

    low: float
    high: float
    colours: tuple[_Colour, ...]

    def style(self, value: float) -> str:
        span = math.log(max(2.0, self.high / self.low))
        place = min(1.0, math.log(max(value, self.low) / self.low) / span)
        step = min(int(2 * place), 1)
        share, ends = 2 * place - step, zip(*self.colours[step : step + 2], strict=True)
        colour = bytes(round(a + share * (b - a)) for a, b in ends).hex()
        return f"background:#{colour};color:{'#fff' if place > 0.65 else '#111'}"


class Maps:
    def __init__(self, entries: list[TensorSummary]) -> None:
        shown = (e for e in entries if e.error or not is_never_a_matrix(e.role))
        self.cells = grouped(shown, lambda entry: (entry.role, entry.layer))
        self.sums = {place: total(own) for place, own in self.cells.items()}
        layers = {layer for _, layer in self.cells}
        self.layers = [*[None] * (None in layers), *sorted(filter(None, layers))]
        self.roles = sorted({role for role, _ in self.cells}, key=list(Role).index)

    def of_bits(self) -> Html:
        return self._map(lambda own: own.bits, _BLUES, "{:.3g}".format, "")

    def of_error(self) -> Html:
        return self._map(lambda own: 100 * (own.error or 0), _REDS, _two_digits, "%")

    def _map(
        self,
        value: Callable[[Totals], float],
        colours: tuple[_Colour, ...],
        label: Callable[[float], str],
        unit: str,
    ) -> Html:
        if not self.cells:
            return note("The output holds no matrices.")
        values = {place: value(own) for place, own in self.sums.items() if own.error is not None}
        levels = sorted({each for each in values.values() if each > 0})
        scale = _Scale(min(levels, default=1), max(levels, default=1), colours)
        is_roomy = len(self.layers) <= _MOST_LABELLED_LAYERS

        def cell(place: tuple[Role, Layer | None]) -> Html:
            if place not in self.sums:
                return tag("td")
            own = value(self.sums[place])
            text = label(own) if is_roomy and (own or place in values) else ""
            look = {"style": scale.style(own)} if place in values else {"class_": "plain"}
            return tag("td", text, title=self._details(place), **look)

        heading = tag("tr", tag("th", "layer"), *self._layer_labels(1 if is_roomy else 5))
        rows = (
            tag("tr", tag("th", role_name(role)), *(cell((role, layer)) for layer in self.layers))
            for role in self.roles
        )
        keys = {label(level) + unit: scale.style(level) for level in _legend_levels(levels)}
        legend = [tag("span", text, style=style) for text, style in keys.items()]
        if len(values) < len(self.sums):
            legend.append(tag("span", "not quantized", class_="plain"))
        grid = tag("table", tag("thead", heading), tag("tbody", *rows))
        return tag("div", grid, tag("p", *legend, class_="legend"), class_="map")

    def _layer_labels(self, step: int) -> Iterator[Html]:
        for layer in self.layers:
            yield tag("th", layer_name(layer) if layer and layer[1] % step == 0 else "")

    def _details(self, place: tuple[Role, Layer | None]) -> str:
        (role, layer), entries, own = place, self.cells[place], self.sums[place]
        facts = (
            f"{role_name(role)}{f', layer {layer_name(layer)}' if layer else ''}",
            ", ".join(dict.fromkeys(entry.codec for entry in entries)),
            f"{own.bits:.2f} bits",
            format_size(own.size),
            *([] if own.error is None else [f"error {percent(own.error)}"]),
        )
        return "; ".join(facts)


def _two_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 9.95 else f"{value:.1f}"


def _legend_levels(levels: list[float]) -> list[float]:
    if len(levels) <= _LEGEND_STEPS:
        return levels
    ratio = levels[-1] / levels[0]
    return [levels[0] * ratio ** (step / (_LEGEND_STEPS - 1)) for step in range(_LEGEND_STEPS)]
