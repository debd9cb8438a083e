"""The commands that run the model."""

from collections.abc import Callable
from typing import Any

import click

from streamq import defaults
from streamq.cli import options, usage
from streamq.cli.reporting import reporting


def _count(name: str, default: int, text: str) -> Callable[[Any], Any]:
    return click.option(name, type=int, default=default, show_default=True, metavar="N", help=text)


_context = _count("--context", defaults.CONTEXT, "The length of each sequence.")
_memory = click.option(
    "--memory", metavar="SIZE", help="Cap on peak memory.  [default: 3/4 of what is available]"
)
_workers = click.option(
    "--workers", type=int, metavar="N", help="Threads for the arithmetic.  [default: one per core]"
)


@click.command(cls=usage.Command, examples=["owner/model imatrix.gguf --text calibration.txt"])
@click.argument("source", metavar="SRC")
@click.argument("output", metavar="IMATRIX.gguf")
@click.option("--text", metavar="FILE", help="Text to run the model on.  [default: random tokens]")
@_count("--tokens", defaults.CALIBRATION_TOKENS, "How many tokens to run.")
@_context
@options.family
@options.revision
@click.option("--restart", is_flag=True, help="Discard an unfinished pass.")
@_memory
@_workers
@options.as_json
def calibrate(as_json: bool, **arguments: Any) -> None:
    """Measure an importance matrix for --imatrix, one layer at a time."""
    with reporting(as_json) as report:
        from streamq.api import quality
        from streamq.cli import quality_text

        report.show(
            quality.calibrate(**arguments, progress=report.progress), quality_text.calibration
        )


@click.command(
    "eval", cls=usage.Command, examples=["owner/model model-4bit/ model.gguf --text held-out.txt"]
)
@click.argument("source", metavar="SRC")
@click.argument("outputs", metavar="OUT...", nargs=-1, required=True)
@click.option("--text", metavar="FILE", required=True, help="Text to run the models on.")
@_count("--tokens", defaults.EVALUATION_TOKENS, "How many tokens to run.")
@_context
@options.family
@options.revision
@_memory
@_workers
@options.as_json
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Measure how far each output's predictions are from its source's."""
    with reporting(as_json) as report:
        from streamq.api import quality
        from streamq.cli import quality_text

        report.show(
            quality.evaluate(**arguments, progress=report.progress), quality_text.evaluation
        )
