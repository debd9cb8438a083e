"""The commands that run the model, and their results as text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from streamq import defaults
from streamq.cli import options, usage
from streamq.cli.rendering import coverage, duration, table
from streamq.cli.reporting import reporting
from streamq.sizes import format_size

if TYPE_CHECKING:
    from streamq.results import Calibration, Evaluation, OutputQuality


_context = click.option(
    "--context",
    type=int,
    default=defaults.CONTEXT,
    show_default=True,
    metavar="N",
    help="The length of each sequence.",
)
_memory = click.option(
    "--memory", metavar="SIZE", help="Cap on peak memory.  [default: 3/4 of what is available]"
)
_workers = click.option(
    "--workers", type=int, metavar="N", help="Threads for the arithmetic.  [default: one per core]"
)


@click.command(cls=usage.Command, examples=["owner/model imatrix.gguf --text calibration.txt"])
@click.argument("source", metavar="SRC")
@click.argument("output", metavar="IMATRIX.gguf")
@options.text("What to run the model on.")
@options.tokens(defaults.CALIBRATION_TOKENS)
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

        report.show(quality.calibrate(**arguments, progress=report.progress), _calibration)


@click.command(
    "eval", cls=usage.Command, examples=["owner/model model-4bit/ model.gguf --text held-out.txt"]
)
@click.argument("source", metavar="SRC")
@click.argument("outputs", metavar="OUT...", nargs=-1, required=True)
@options.text("What to run the models on.")
@options.tokens(defaults.EVALUATION_TOKENS)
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

        report.show(quality.evaluate(**arguments, progress=report.progress), _evaluation)


def _calibration(result: "Calibration") -> Iterator[str]:
    yield f"Wrote {result.output}: {result.entries:,} entries, in {duration(result.seconds)}."
    origin = f"tokens of {result.text}" if result.text else "random tokens"
    yield f"Measured on {result.tokens:,} {origin}, in {result.sequences:,} sequence(s)."
    if result.layers_resumed:
        yield f"An earlier run had done {result.layers_resumed} of {result.layers} layers."
    yield from coverage(result.coverage)
    yield from (f"warning: {warning}" for warning in result.warnings)


def _row(found: "OutputQuality") -> tuple[str, ...]:
    size = found.output, found.kind, format_size(found.weight_bytes), f"{found.bits_per_weight:.2f}"
    if not (scores := found.scores):
        return (*size, "", "", "", "")
    error = "" if scores.kl_standard_error is None else f"{scores.kl_standard_error:.5f}"
    agreement = f"{scores.top1_agreement:.1%}"
    return (*size, f"{scores.kl_divergence:.5f}", error, agreement, f"{scores.perplexity:.3f}")


def _evaluation(result: "Evaluation") -> Iterator[str]:
    heading = ("model", "kind", "size", "bits", "KL", "std. error", "top-1", "perplexity")
    size, perplexity = format_size(result.source_bytes), f"{result.source_perplexity:.3f}"
    source = ("source", "", size, "", "", "", "", perplexity)
    yield from table([heading, source, *map(_row, result.outputs)], right_aligned=range(2, 8))
    yield (
        f"Measured on {result.tokens:,} tokens of {result.text}, in {result.sequences:,} "
        f"sequence(s), in {duration(result.seconds)}."
    )
    yield from (f"note: {found.output}: {note}" for found in result.outputs for note in found.notes)
    yield from (f"warning: {warning}" for warning in result.warnings)
