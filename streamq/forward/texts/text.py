"""--text, or the built-in text in its place. Only asking for tokens imports transformers."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from streamq import defaults
from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.locations import Location
from streamq.errors import InputError
from streamq.extras import require_quality
from streamq.models.weights import Model
from streamq.sizes import MiB

if TYPE_CHECKING:
    from streamq.forward.texts.drawing import Drawn
    from streamq.forward.texts.files import TextFile
    from streamq.forward.tokens import Sequences

Texts = Location | Sequence[Location]
CALIBRATION = Path(__file__).with_name("calibration.jsonl")
EVALUATION = Path(__file__).with_name("evaluation.jsonl")
BUILT_IN = "the built-in text"
_MOST_NAMES = 3


class Text:
    """It serves one source. A budget plans several times, so it keeps what it has drawn."""

    def __init__(
        self, given: Texts | None, built_in: Path = CALIBRATION, has_count: bool = False
    ) -> None:
        """`has_count`: the user gave --tokens, and should hear if a built-in text has fewer."""
        self.is_built_in, self._has_count = given is None, has_count
        given = built_in if given is None else given
        self._paths = [given] if isinstance(given, str | os.PathLike) else list(given)
        if not self._paths:
            raise InputError("--text is an empty list. Give a file, or leave it out.")
        self.notes: list[str] = []  # Known once `sequences` has run.
        self._drawn: dict[tuple[int, int], Drawn] = {}
        self._first: dict[tuple[int, int], Sequences | None] = {}

    @property
    def name(self) -> str:
        names = [Path(path).name for path in self._paths]
        if len(names) > _MOST_NAMES:
            names[_MOST_NAMES - 1 :] = [f"{len(names) - _MOST_NAMES + 1:,} more files"]
        return BUILT_IN if self.is_built_in else _listed(names)

    def locate(self) -> str:
        return BUILT_IN if self.is_built_in else _listed([os.fspath(p) for p in self._paths])

    @cached_property
    def checksum(self) -> str:
        """Of each file's size and start, which tells one text from another well enough."""
        sums: list[str] = []
        for file in self._files:
            file.check()
            with file.opened() as stream:
                sums += checksum(stream.read(MiB)), str(stream.seek(0, os.SEEK_END))
        return combined_checksum(sums)

    def check(self) -> None:
        """Call it before importing the files of `forward` that need torch."""
        _ = self._files
        require_quality()

    def sequences(
        self, model: Model, count: int, least: int = 0, context: int = defaults.CONTEXT
    ) -> "Sequences":
        """Up to `count` tokens, in whole sequences. A text with fewer than `least` is refused."""
        tokens, warnings = self._draw(model, count, context).sequences
        from streamq.forward.tokens import Sequences, whole_sequences

        wanted = whole_sequences(count, context)
        if tokens.size < min(least, wanted):
            raise InputError(
                f"{self.locate()} gives only {tokens.size:,} tokens, and this job needs at least "
                f"{least:,}. Give a longer text or more files, or leave out --text for {BUILT_IN}."
            )
        return Sequences(tokens, [*warnings, *self._shortage(tokens.size, wanted)])

    def is_drawn_from_start(self, model: Model, count: int) -> bool:
        """Whether `sequences` gives the same as `first_sequences`."""
        return self._draw(model, count, defaults.CONTEXT).is_from_start

    def first_sequences(
        self, model: Model, count: int, context: int = defaults.CONTEXT
    ) -> "Sequences | None":
        """What the first releases ran: the start of one file, whatever it holds, as plain text."""
        self.check()
        from streamq.forward.tokens import Sequences, first_tokens, load_tokenizer, whole_sequences

        if (count, context) not in self._first:
            self._first[count, context] = None
            if not self.is_built_in and len(self._files) == 1:
                with suppress(InputError), self._files[0].opened() as stream:
                    tokens = first_tokens(load_tokenizer(model), stream, count, context)
                    short = self._shortage(tokens.size, whole_sequences(count, context))
                    self._first[count, context] = Sequences(tokens, short)
        return self._first[count, context]

    @cached_property
    def _files(self) -> list["TextFile"]:
        from streamq.forward.texts.files import distinct_files  # Other jobs start sooner without.

        return distinct_files(self._paths)

    def _draw(self, model: Model, count: int, context: int) -> "Drawn":
        if (count, context) not in self._drawn:
            self.check()
            for file in self._files:  # Before the seconds that importing transformers takes.
                file.check()
            from streamq.forward.texts.chat import Chat
            from streamq.forward.texts.drawing import draw
            from streamq.forward.tokens import load_tokenizer

            tokenizer, source = load_tokenizer(model), model.checkpoint.source.locate()
            chat = Chat(tokenizer, source, may_write_plainly=self.is_built_in)
            self._drawn[count, context] = draw(self._files, tokenizer, chat, count, context)
            if self.is_built_in and not tokenizer.chat_template:
                self.notes = [
                    f"The source has no chat template, so the conversations in {BUILT_IN} are "
                    "written out plainly."
                ]
        return self._drawn[count, context]

    def _shortage(self, found: int, wanted: int) -> list[str]:
        if found >= wanted or (self.is_built_in and not self._has_count):
            return []
        subject = BUILT_IN.capitalize() if self.is_built_in else self.locate()
        verb = "gives" if len(self._paths) == 1 else "give"
        return [f"{subject} {verb} only {found:,} of the {wanted:,} tokens."]


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
