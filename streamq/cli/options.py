"""Options that several commands share. Their values are checked by the API."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from streamq import defaults

Command = TypeVar("Command", bound=Callable[..., Any])


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _optional(name: str, default: object, metavar: str, text: str) -> Callable[[Any], Any]:
    """The API gets None where it is not given, since a recipe may then decide it."""
    return click.option(
        name, type=type(default), metavar=metavar, help=f"{text}  [default: {default}]"
    )


def text(use: str) -> Callable[[Any], Any]:
    return click.option(
        "--text",
        multiple=True,
        metavar="FILE",
        callback=lambda _, __, files: files or None,
        help=f"{use} Plain text, or JSONL or Parquet of texts or conversations. It may repeat.  "
        "[default: a built-in text]",
    )


def tokens(default: int) -> Callable[[Any], Any]:
    return _optional("--tokens", default, "N", "How many tokens to run.")


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
revision = click.option("--revision", metavar="REF", help="A Hub model's branch, tag or commit.")
restart = click.option(
    "--restart", is_flag=True, help="Discard the job in OUT, finished or not, and start again."
)
update = click.option(
    "--update",
    is_flag=True,
    help="After SRC has changed, redo only what that touches in a finished output.",
)

family = click.option(
    "--family", metavar="FILE", help="A TOML file that describes the model's family."
)
shard_size = _optional(
    "--shard-size",
    defaults.SHARD_SIZE,
    "SIZE",
    "The most in one weight file. A GGUF file is split only if this is given.",
)
replace_non_finite = click.option(
    "--replace-non-finite", is_flag=True, help="Make NaN and infinite weights zero, and go on."
)

imatrix = click.option(
    "--imatrix", metavar="FILE", help="Importance from `streamq calibrate` or llama-imatrix."
)

_llama_cpp = _together(
    click.option(
        "--tensor-type",
        multiple=True,
        metavar="REGEX=TYPE",
        help="GGUF: the type of matching tensors. The first match wins.",
    ),
    click.option(
        "--tensor-type-file", multiple=True, metavar="FILE", help="GGUF: a file of REGEX=TYPE."
    ),
    click.option("--output-tensor-type", metavar="TYPE", help="GGUF: the type of the head."),
    click.option("--token-embedding-type", metavar="TYPE", help="GGUF: the type of the embedding."),
    click.option("--pure", is_flag=True, help="GGUF: only the preset's base type."),
    click.option(
        "--pre-tokenizer",
        metavar="NAME",
        help="GGUF: llama.cpp's name for a pre-tokenizer that streamq does not know.",
    ),
    click.option(
        "--override-kv",
        multiple=True,
        metavar="KEY=TYPE:VALUE",
        help="GGUF: set a metadata key to an int, float, bool or str. It may repeat.",
    ),
)

settings = _together(
    _optional(
        "--to",
        defaults.TARGET,
        "TARGET",
        "mlx, gguf, compressed-tensors, auto-round, jang, safetensors or bf16. "
        "A recipe may imply one; a .gguf name, or --imatrix alone, implies gguf.",
    ),
    click.option(
        "--runtime",
        metavar="NAME",
        help="Where a target has two: vllm or transformers; mlx-lm or mlx-vlm.",
    ),
    click.option("--text-only", is_flag=True, help="Drop the vision tower, for MLX and GGUF."),
    _optional("--bits", defaults.BITS, "N", "2, 3, 4, 5, 6 or 8; 16 only converts the layout."),
    _optional("--group-size", defaults.GROUP_SIZE, "N", "Weights per scale: 32, 64 or 128."),
    click.option("--size", metavar="SIZE", help="Mix codecs so that the output fits, as in 48GB."),
    click.option("--bpw", metavar="N", help="Mix codecs to this many bits per weight, as in 3.7."),
    click.option(
        "--recipe",
        multiple=True,
        metavar="FILE|NAME",
        help="A preset such as Q4_K_M or W4A16, or an MLX, AXQuant, JANG, llama.cpp, "
        "compressed-tensors, AutoRound or streamq recipe. A later one wins.",
    ),
    click.option(
        "--rule",
        multiple=True,
        metavar="PATTERN=CODEC",
        help="Override the recipe, as in 'down_proj=affine-6-g64'. A later one wins.",
    ),
    family,
    click.option(
        "--strict",
        is_flag=True,
        help="Refuse fallbacks, unmatched rules, untested families, and settings that the "
        "runtime ignores.",
    ),
    revision,
    _optional(
        "--method",
        defaults.METHOD,
        "NAME",
        "".join(f"{name}: {use}; " for name, use in defaults.METHODS.items())
        + "auto: search where it has measured better.",
    ),
    imatrix,
    text("What gptq or tune runs the model on; with no --method, it means tune."),
    _optional("--iters", defaults.ITERS, "N", "Steps of tuning for each layer."),
    _optional(
        "--tokens",
        defaults.CALIBRATION_TOKENS,
        "N",
        f"How much of the text to run. gptq takes {defaults.FEEDBACK_TOKENS} unless told.",
    ),
    click.option(
        "--kv-cache", metavar="fp8", help="compressed-tensors: add scales for an FP8 KV cache."
    ),
    shard_size,
    click.option("--emit", multiple=True, metavar="axquant", help="Also write AXQuant's manifest."),
    replace_non_finite,
    _llama_cpp,
)

machine = _together(
    click.option(
        "--memory",
        metavar="SIZE",
        help="Cap on peak memory, such as 512MiB; on a cluster, of each worker.  "
        "[default: 3/4 of what is available]",
    ),
    click.option(
        "--workers", type=int, metavar="N", help="The most tasks at once.  [default: one per core]"
    ),
)

cluster = _together(
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler."),
    click.option("--scheduler-file", metavar="FILE", help="Run on the scheduler that wrote FILE."),
)
