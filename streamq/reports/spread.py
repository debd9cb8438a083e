"""How the error varies among a layer's experts: a box plot for each of their roles."""

import statistics
from collections.abc import Iterator

from streamq.models.roles import Role
from streamq.reports.entries import Layer, TensorSummary, grouped
from streamq.reports.markup import Html, layer_name, note, percent, role_name, tag

_WIDTH, _HEIGHT = 380, 170
_LEFT, _TOP, _BOTTOM = 44, 8, 150  # Of the plot within that.
_MOST_LABELS = 8
_LEAST_REACH = 0.02  # Of the axis, either way.
_EXPERT_ROLES = (Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_DOWN)

_Errors = dict[int, float]


def expert_spread(entries: list[TensorSummary]) -> Html | None:
    """None for a model with no quantized experts."""
    quantized = [entry for entry in entries if entry.error and entry.role in _EXPERT_ROLES]
    if not quantized:
        return None
    plots: dict[Role, dict[Layer, _Errors]] = {role: {} for role in _EXPERT_ROLES}
    for (role, layer), own in grouped(quantized, lambda e: (e.role, e.layer)).items():
        errors = {expert: error for entry in own for expert, error in entry.experts.items()}
        if layer and errors and statistics.median(errors.values()) > 0:
            plots[role][layer] = errors
    if not (everywhere := [errors for plot in plots.values() for errors in plot.values()]):
        if any(entry.error and entry.error.relative for entry in quantized):
            return note("This manifest has only one error for each stack of experts.")
        return note("The experts' codes were kept without loss.")
    ratios = [ratio for errors in everywhere for ratio in _ratios(errors)]
    axis = min(*ratios, -_LEAST_REACH), max(*ratios, _LEAST_REACH)
    figures = (
        tag("figure", tag("figcaption", role_name(role)), _plot(dict(sorted(plot.items())), axis))
        for role, plot in plots.items()
        if plot
    )
    return tag("div", *figures, class_="plots")


def _ratios(errors: _Errors) -> list[float]:
    """Against the layer's median, so that layers of different widths share one axis."""
    median = statistics.median(errors.values())
    return sorted(error / median - 1 for error in errors.values())


def _plot(layers: dict[Layer, _Errors], axis: tuple[float, float]) -> Html:
    low, high = axis
    step = (_WIDTH - _LEFT) / len(layers)
    every = -(-len(layers) // _MOST_LABELS)

    def y(ratio: float) -> float:
        return round(_BOTTOM - (ratio - low) / (high - low) * (_BOTTOM - _TOP), 1)

    def marks() -> Iterator[Html]:
        for level in (0.0, *(end for end in axis if abs(y(end) - y(0)) > 10)):
            yield tag("path", d=f"M{_LEFT} {y(level)}H{_WIDTH}", class_="rule")
            text = f"{level:+.0%}" if level else "median"
            yield tag("text", text, x=_LEFT - 5, y=y(level) + 3, text_anchor="end")
        for number, (layer, errors) in enumerate(layers.items()):
            x, ratios = round(_LEFT + (number + 0.5) * step, 1), _ratios(errors)
            quarter = len(ratios) // 4
            bottom, top = y(ratios[quarter]) + 0.5, y(ratios[-1 - quarter]) - 0.5
            yield tag(
                "g",
                tag("title", _details(layer, errors)),
                tag("path", d=f"M{x} {y(ratios[0])}V{y(ratios[-1])}"),
                tag("path", d=f"M{x} {bottom}V{top}", stroke_width=round(min(0.6 * step, 12), 1)),
            )
            if number % every == 0:
                yield tag("text", layer_name(layer), x=x, y=_HEIGHT - 5, text_anchor="middle")

    return tag("svg", *marks(), viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")


def _details(layer: Layer, errors: _Errors) -> str:
    worst = max(errors, key=errors.__getitem__)
    return (
        f"layer {layer_name(layer)}: {len(errors)} experts, from {percent(min(errors.values()))} "
        f"to {percent(errors[worst])} in expert {worst}"
    )
