"""The page that compares a release's outputs. It lies in the release's top folder."""

from collections.abc import Iterator

from streamq.releases import evidence
from streamq.releases.addresses import relative
from streamq.releases.commands import running, shell
from streamq.releases.listing import Listing
from streamq.releases.plot import plot
from streamq.reports.markup import Html, escaped, note, percent, table, tag
from streamq.reports.page import document
from streamq.sizes import format_size


def comparison(listing: Listing) -> str:
    origin = (
        listing.base_model,
        listing.commit and f"commit {listing.commit[:12]}",
        f"the source takes {format_size(listing.source_bytes)}",
    )
    parts = [
        tag("header", tag("h1", listing.name), note(" · ".join(filter(None, origin)))),
        tag("section", tag("h2", "Outputs"), *_outputs(listing), id="outputs"),
    ]
    if drawn := plot(listing):
        parts.append(tag("section", tag("h2", "Quality against size"), Html(drawn), id="quality"))
    parts.append(tag("section", tag("h2", "Commands"), *_commands(listing), id="commands"))
    return document(f"{listing.name}: streamq release", *parts)


def _outputs(listing: Listing) -> Iterator[Html]:
    heading = ["Output", "Format", "Method", *evidence.heading(listing), "Relative error"]
    rows = (
        (
            tag("a", output.label, href=relative(output.folder, "")),
            evidence.format_name(output.target),
            output.method,
            *evidence.figures(listing, output),
            percent(output.relative_error),
        )
        for output in evidence.by_size(listing)
    )
    yield table(heading, rows, range(3, len(heading)))
    if remarks := evidence.remarks(listing):
        yield tag("ul", *(tag("li", f"{labels}: {remark}") for labels, remark in remarks))
    yield from map(note, evidence.explanation(listing))
    yield note("Relative error is the norm of the weights' error over the norm of the weights.")


def _commands(listing: Listing) -> Iterator[Html]:
    yield note("The first runs the output, from this page's folder. The second made it.")
    for output in evidence.by_size(listing):
        yield tag("h3", output.label)
        yield _code(running(listing, output, from_top=True).lines)
        yield _code([shell(output.command)])


def _code(lines: list[str]) -> Html:
    return tag("pre", tag("code", Html("\n".join(map(escaped, lines)))))
