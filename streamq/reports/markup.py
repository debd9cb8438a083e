"""HTML in which every string is escaped unless it was built here. Names come from strangers."""

import html
from collections.abc import Iterable, Sequence

from streamq.models.roles import Role
from streamq.reports.entries import Layer


class Html(str):
    __slots__ = ()


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escaped(text: str) -> Html:
    return text if isinstance(text, Html) else Html(html.escape(printable(text)))


def joined(children: Iterable[str]) -> Html:
    return Html("".join(map(escaped, children)))


def tag(name: str, *children: str, **attributes: object) -> Html:
    """In an attribute's name, `_` stands for `-`, and one at the end is dropped."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escaped(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{joined(children)}</{name}>")


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def table(heading: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[int]) -> Html:
    def row(cell: str, values: Sequence[str]) -> Html:
        kinds = ("number" if column in numbers else None for column in range(len(values)))
        return tag("tr", *(tag(cell, v, class_=k) for v, k in zip(values, kinds, strict=True)))

    body = tag("tbody", *(row("td", values) for values in rows))
    return tag("div", tag("table", tag("thead", row("th", heading)), body), class_="list")


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.2%}"


def role_name(role: Role) -> str:
    return role.value.replace("_", " ")


def layer_name(layer: Layer | None) -> str:
    return "" if layer is None else f"{'p' * layer[0]}{layer[1]}"
