"""Progress on stderr: a bar on a terminal, plain lines in a log."""

import sys
import time
from contextlib import suppress
from typing import Any

from streamq.cli.rendering import duration
from streamq.sizes import format_size

_SECONDS_BETWEEN_LINES = 10.0


class ProgressDisplay:
    """Plain lines: one as a stage starts, one as it ends, and a few between."""

    def __init__(self) -> None:
        self._stage = ""
        self._started = self._shown = 0.0
        self._done_at_start = 0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now, is_new = time.monotonic(), stage != self._stage
        if is_new:
            self._stage, self._started, self._done_at_start = stage, now, done
        text = f"{format_size(done)} of {format_size(total)}" if total > 1 else ""
        if done > self._done_at_start and now > self._started:
            rate = (done - self._done_at_start) / (now - self._started)
            text += f", {format_size(rate)}/s, {duration((total - done) / rate)} left"
        with suppress(OSError):  # A log that is full or closed must not stop the job.
            self._draw(text, done, total, is_new)

    def _draw(self, text: str, done: int, total: int, is_new: bool) -> None:
        if is_new or done >= total or time.monotonic() - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = time.monotonic()
            print(f"{self._stage}: {text}".removesuffix(": "), file=sys.stderr, flush=True)

    def close(self) -> None:
        pass


class _Bar(ProgressDisplay):
    _bar: Any = None

    def _draw(self, text: str, done: int, total: int, is_new: bool) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress

            columns = ("{task.description}", BarColumn(), "{task.fields[text]}")
            self._bar = Progress(
                *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
            )
            self._task = self._bar.add_task("", text="")
            self._bar.start()
        self._bar.update(
            self._task, description=self._stage, completed=done, total=total, text=text
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


class _Silent(ProgressDisplay):
    def _draw(self, text: str, done: int, total: int, is_new: bool) -> None:
        pass


def progress_display() -> ProgressDisplay:
    if not sys.stderr:  # It was closed, as by `2>&-`.
        return _Silent()
    return _Bar() if sys.stderr.isatty() else ProgressDisplay()
