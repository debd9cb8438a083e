"""What a newcomer sees: the commands in the order of their use, and examples of each."""

from collections.abc import Sequence
from typing import Any

import click

_FIRST = ("quantize", "plan", "verify", "status", "inspect", "report", "recipe")


class Command(click.Command):
    """Shows its examples in its help, and after a mistake in its syntax."""

    def __init__(self, *args: Any, examples: Sequence[str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.examples = examples

    def _example_text(self) -> str:
        return "For example:" + "".join(f"\n  streamq {self.name} {e}" for e in self.examples)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(f"\n{self._example_text()}\n")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            message = f"{error.format_message()}\n\n{self._example_text()}"
            raise click.UsageError(message, ctx) from None


class Commands(click.Group):
    command_class = Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_FIRST, *(name for name in super().list_commands(ctx) if name not in _FIRST)]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """click would cut each summary short to fit the terminal; these wrap."""
        summaries = [
            (name, self.commands[name].get_short_help_str(limit=200))
            for name in self.list_commands(ctx)
        ]
        with formatter.section("Commands"):
            formatter.write_dl(summaries)
