"""The `release` command, and its result as text."""

from collections.abc import Iterator
from typing import Any

import click

from streamq import defaults
from streamq.cli import options, usage
from streamq.cli.rendering import duration, table
from streamq.cli.reporting import reporting
from streamq.results import ReleasedOutput, ReleaseResult
from streamq.sizes import format_size

# The options of `quantize` that go to each output whose target takes them.
SHARED = (
    *("method", "imatrix", "text", "iters", "tokens", "runtime", "text_only", "group_size"),
    *("shard_size", "family", "pre_tokenizer", "override_kv", "kv_cache", "replace_non_finite"),
    *("revision", "strict"),
)


@click.command(
    cls=usage.Command,
    examples=[
        "owner/model out/ --make gguf,mlx-4,mlx-8,W4A16,gguf-48GB --dry-run",
        "owner/model out/ --make gguf,mlx --upload me --disk 200GB",
        "owner/model out/ --make gguf,mlx --upload me --update",
    ],
)
@click.argument("source", metavar="SRC")
@click.argument("output", metavar="DIR")
@click.option(
    "--make",
    multiple=True,
    required=True,
    metavar="LIST",
    help="With commas: gguf or mlx for the usual ladder, presets such as Q4_K_M or W4A16, mlx-N, "
    "sizes such as gguf-48GB or mlx-3.5bpw, and recipe files.",
)
@click.option("--name", metavar="NAME", help="The model's, in files' names.  [default: SRC's]")
@click.option("--base-model", metavar="ID", help="For the cards, if SRC is not a Hub id.")
@click.option("--dry-run", is_flag=True, help="Show each size and the disk needed; write nothing.")
@click.option("--no-eval", is_flag=True, help="Do not score the outputs.")
@click.option(
    "--eval-text",
    multiple=True,
    metavar="FILE",
    callback=lambda _, __, files: files or None,
    help="What to score on. It may repeat.  [default: a built-in text]",
)
@click.option(
    "--eval-tokens",
    type=int,
    metavar="N",
    help=f"How much of it.  [default: {defaults.EVALUATION_TOKENS}]",
)
@click.option("--upload", metavar="OWNER", help="Upload to this user or organization on the Hub.")
@click.option("--public", is_flag=True, help="Make the repositories public, not private.")
@click.option(
    "--disk", metavar="SIZE", help="Keep DIR under this, by removing what the Hub has confirmed."
)
@options.update
@click.option("--restart", is_flag=True, help="Make the listed outputs anew, finished or not.")
@options.machine
@options.cluster
@options.as_json
def release(as_json: bool, **arguments: Any) -> None:
    """Make several outputs from one read, with scores and cards, and upload them.

    Run it again to continue, or with a longer list to add outputs.
    """
    with reporting(as_json) as report:
        from streamq import api

        report.show(api.release(**arguments, progress=report.progress), _lines)


def _row(found: ReleasedOutput) -> tuple[str, ...]:
    return (
        found.path,
        found.state,
        format_size(found.output_bytes),
        f"{found.bits_per_weight:.2f}",
        "" if found.kl_divergence is None else f"{found.kl_divergence:.4f}",
        "" if found.top1_agreement is None else f"{found.top1_agreement:.1%}",
    )


def _lines(result: ReleaseResult) -> Iterator[str]:
    yield from (f"note: {note}" for note in result.notes)
    yield from (f"warning: {warning}" for warning in result.warnings)
    is_scored = any(found.kl_divergence is not None for found in result.outputs)
    heading = ("output", "", "size", "bits", "KL" * is_scored, "top-1" * is_scored)
    yield from table([heading, *map(_row, result.outputs)], right_aligned=range(2, 6))
    whole = f"{len(result.outputs):,} output(s) of {format_size(result.output_bytes)} together"
    if result.dry_run:
        yield (
            f"{whole}. Making them takes {format_size(result.disk_bytes)} of disk, and at most "
            f"{format_size(result.memory_bytes)} of memory."
        )
        return
    yield f"{result.output} has {whole}, after {duration(result.seconds)}."
    yield from dict.fromkeys(f"Uploaded to {found.url}" for found in result.outputs if found.url)
