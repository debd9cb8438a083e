"""The `streamq` command. The API is imported inside each command, so that --help stays quick."""

import atexit
import gc
import os
import sys
from typing import Any

import click

from streamq.cli import options, quality, release, usage
from streamq.cli.reporting import forget_a_full_log, reporting
from streamq.version import __version__


@click.group(
    cls=usage.Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="`streamq COMMAND --help` gives a command's options, and examples.",
)
@click.version_option(__version__, prog_name="streamq")
def main() -> None:
    """Quantize language models larger than RAM.

    Exit codes: 0 done, 1 failed, 2 bad input or usage, 130 interrupted.
    """
    # Imports and plans make many objects and few cycles; collecting them costs tenths of a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    atexit.register(forget_a_full_log)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin at start-up.


@main.command(
    examples=[
        "owner/model model-4bit/ --to mlx --bits 4",
        "owner/model model.gguf --recipe Q4_K_M",
        "owner/model model-w4a16/ --recipe W4A16",
        "owner/model model-small/ --size 48GB",
    ]
)
@click.argument("source", metavar="SRC")
@click.argument("output", metavar="OUT")
@options.settings
@options.restart
@options.update
@options.machine
@options.cluster
@options.as_json
def quantize(as_json: bool, **arguments: Any) -> None:
    """Quantize a model, or continue an interrupted job.

    SRC is a folder, a .safetensors or .gguf file, a Hub id or a URL. OUT is a folder; or a GGUF
    file or a zarr store, if its name ends in .gguf or .zarr.
    """
    with reporting(as_json) as report:
        from streamq import api

        report.show(api.quantize(**arguments, progress=report.progress))


@main.command(
    examples=[
        "owner/model --bits 4 --memory 2GiB",
        "owner/model --recipe mixed_3_6 --explain down_proj",
    ]
)
@click.argument("source", metavar="SRC")
@click.argument("output", metavar="[OUT]", required=False)
@options.settings
@click.option("--explain", metavar="NAME", help="Show which rule wins for these tensors, and why.")
@options.machine
@options.cluster
@options.as_json
def plan(as_json: bool, **arguments: Any) -> None:
    """Show what quantize would do, and write no output.

    SRC, OUT and the options are those of quantize. Only headers are read, unless --size or --bpw
    is given.
    """
    with reporting(as_json) as report:
        from streamq import api

        report.show(api.plan(**arguments, progress=report.progress))


@main.command(examples=["--list", "owner/model --size 48GB > mine.toml"])
@click.argument("source", metavar="[SRC]", required=False)
@click.option("--list", "list_presets", is_flag=True, help="List the presets that --recipe takes.")
@options.settings
@options.machine
@options.as_json
def recipe(as_json: bool, list_presets: bool, **arguments: Any) -> None:
    """List the presets, or print the options as a TOML recipe to edit."""
    if list_presets == (arguments["source"] is not None):
        raise click.UsageError("Give either SRC or --list.")
    with reporting(as_json) as report:
        from streamq import api

        if list_presets:
            report.show(api.presets())
        else:
            text = api.recipe(**arguments, progress=report.progress)
            report.warn(text.warnings)
            report.show(text)


@main.command(examples=["owner/model-fp8 model-bf16/"])
@click.argument("source", metavar="SRC")
@click.argument("output", metavar="OUT")
@options.shard_size
@options.family
@options.replace_non_finite
@options.revision
@options.restart
@options.machine
@options.cluster
@options.as_json
def dequantize(as_json: bool, **arguments: Any) -> None:
    """Decode a quantized model into BF16 safetensors for transformers."""
    with reporting(as_json) as report:
        from streamq import api

        report.show(api.dequantize(**arguments, progress=report.progress))


@main.command(examples=["owner/model", "model.gguf"])
@click.argument("path")
@options.revision
@options.as_json
def inspect(as_json: bool, **arguments: Any) -> None:
    """List the tensors of a source or an output."""
    with reporting(as_json) as report:
        from streamq import api

        report.show(api.inspect(**arguments))


@main.command(examples=["model-4bit/"])
@click.argument("output", metavar="OUT")
@options.as_json
def status(as_json: bool, output: str) -> None:
    """Show how far a job or a release has come, also while it runs."""
    with reporting(as_json) as report:
        from streamq import api

        report.show(api.status(output))


@main.command(examples=["model-4bit/", "model-4bit/ --source owner/model --repair"])
@click.argument("output", metavar="OUT")
@click.option("--source", metavar="SRC", help="Also decode, and compare with this source.")
@click.option(
    "--repair",
    is_flag=True,
    help="Rewrite what is damaged, except tuned weights. Needs --source.",
)
@options.imatrix
@options.revision
@options.machine
@options.as_json
def verify(as_json: bool, **arguments: Any) -> None:
    """Rehash an output or a release, and name what is damaged."""
    with reporting(as_json) as report:
        from streamq import api

        verification = api.verify(**arguments, progress=report.progress)
        report.show(verification)
    sys.exit(0 if verification.ok else 1)


@main.command(examples=["model-4bit.zarr model-4bit/"])
@click.argument("store")
@click.argument("output", metavar="OUT")
@options.restart
@options.machine
@options.cluster
@options.as_json
def export(as_json: bool, **arguments: Any) -> None:
    """Write the runtime's own files from a zarr store."""
    with reporting(as_json) as report:
        from streamq import api

        report.show(api.export(**arguments, progress=report.progress))


@main.command("report", examples=["model-4bit/", "model.gguf --output page.html"])
@click.argument("output", metavar="OUT")
@click.option("--output", "file", metavar="FILE", help="The page.  [default: OUT.report.html]")
@options.as_json
def report_page(as_json: bool, output: str, file: str | None) -> None:
    """Write an HTML page of where an output's bits and errors went."""
    with reporting(as_json) as report:
        from streamq import api

        report.show(api.report(output, file), lambda written: [f"Wrote {written.file}."])


release.release.params += (each for each in quantize.params if each.name in release.SHARED)
main.add_command(release.release)
main.add_command(quality.calibrate)
main.add_command(quality.evaluate)
