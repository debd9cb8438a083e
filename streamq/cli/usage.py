"""What a newcomer sees: the commands in the order of their use, and examples of each."""

import difflib
from collections.abc import Sequence
from typing import Any

import click

from streamq import peer_words
from streamq.errors import printable

_FIRST = ("quantize", "plan", "release", "verify", "status", "inspect", "report", "recipe")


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
            message = f"{printable(self._explained(error))}\n\n{self._example_text()}"
            raise click.UsageError(message, ctx) from None

    def _explained(self, error: click.UsageError) -> str:
        options = [name for each in self.params for name in each.opts if name.startswith("--")]
        if isinstance(error, click.NoSuchOption):
            name = error.option_name
            # click counts the dashes too, by which all short names look alike.
            near = difflib.get_close_matches(name.lstrip("-"), [o[2:] for o in options], 1, 0.7)
            lead = peer_words.for_option(name, options) or (near and f"Did you mean --{near[0]}?")
            return f"No such option: {name}. {lead or ''}".rstrip()
        message = error.format_message()
        if "--recipe" in options and message.startswith("Got unexpected extra argument"):
            # llama-quantize takes these two after its files.
            return f"{message}. A type goes after --recipe, and a count of threads after --workers."
        return message


class Commands(click.Group):
    command_class = Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_FIRST, *(name for name in super().list_commands(ctx) if name not in _FIRST)]

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands and (lead := peer_words.for_command(args[0])):
            raise click.UsageError(f"No such command {args[0]!r}. {lead}", ctx)
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """click would cut each summary short to fit the terminal; these wrap."""
        summaries = [
            (name, self.commands[name].get_short_help_str(limit=200))
            for name in self.list_commands(ctx)
        ]
        with formatter.section("Commands"):
            formatter.write_dl(summaries)
