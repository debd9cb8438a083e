"""The `report` command."""

from collections.abc import Iterator

import click

from streamq.cli import options
from streamq.cli.rendering import render
from streamq.cli.reporting import reporting
from streamq.report.result import WrittenReport


@click.command()
@click.argument("output", metavar="OUT")
@click.option("--output", "file", metavar="FILE", help="The page.  [default: OUT.report.html]")
@options.as_json
def report(as_json: bool, output: str, file: str | None) -> None:
    """Write one HTML page that shows where an output's bits and errors went."""
    with reporting(as_json) as reporter:
        from streamq.api.report import report as write_report

        reporter.show(write_report(output, file))


@render.register
def _written(result: WrittenReport) -> Iterator[str]:
    yield f"Wrote {result.file}."
