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


def _with_default(name: str, default: object, metavar: str, text: str) -> Callable[[Any], Any]:
    return click.option(name, default=default, show_default=True, metavar=metavar, help=text)


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
revision = click.option("--revision", metavar="REF", help="A Hub model's branch, tag or commit.")
restart = click.option("--restart", is_flag=True, help="Replace the job that OUT holds.")

settings = _together(
    _with_default("--to", defaults.TARGET, "TARGET", "mlx or safetensors."),
    _with_default("--bits", defaults.BITS, "N", "2, 3, 4, 5, 6 or 8; 16 only converts the layout."),
    _with_default("--group-size", defaults.GROUP_SIZE, "N", "Weights per scale: 32, 64 or 128."),
    _with_default("--method", defaults.METHOD, "NAME", "rtn: round to nearest, as MLX does."),
    _with_default("--shard-size", defaults.SHARD_SIZE, "SIZE", "The size of each weight file."),
    click.option("--strict", is_flag=True, help="Refuse a plan that has a fallback."),
    revision,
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
