"""What every command shows: progress, then its result or its error, and its exit code."""

import dataclasses
import io
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import click

from streamq import notices
from streamq.cli.rendering import duration, render
from streamq.errors import StreamqError, os_failure, printable
from streamq.sizes import format_size

_SECONDS_BETWEEN_LINES = 10.0
INTERRUPTED = 130
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class ProgressDisplay:
    """Plain lines: one as a stage starts, one as it ends, and a few between."""

    def __init__(self) -> None:
        self._stage = ""
        self._started = self._shown = 0.0
        self._done_at_start = self._done = 0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        # A release has the same stage once for each output.
        is_new = stage != self._stage or done < self._done
        self._done = done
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


@dataclasses.dataclass(frozen=True)
class Report:
    as_json: bool
    progress: ProgressDisplay

    def show(self, result: Any, as_text: Callable[[Any], Iterable[str]] = render) -> None:
        self.progress.close()
        if self.as_json:
            text = json.dumps(dataclasses.asdict(result), indent=2)
        else:
            text = "\n".join(map(printable, as_text(result)))
        try:
            click.echo(text)
        except OSError as error:
            error.filename = "standard output"
            raise

    def warn(self, warnings: list[str]) -> None:
        """For a command whose standard output is meant for a file."""
        self.progress.close()
        for warning in [] if self.as_json else warnings:
            click.echo(printable(f"warning: {warning}"), err=True)

    def tell(self, notice: str) -> None:
        if sys.stderr:
            with suppress(OSError):  # Not by click, which would write over a progress bar.
                print(printable(f"note: {notice}"), file=sys.stderr, flush=True)

    def fail(self, message: str, exit_code: int) -> NoReturn:
        self.progress.close()
        with suppress(OSError):  # A full log must not hide the exit code, or the JSON.
            click.echo(f"streamq: {message}", err=True)
        if self.as_json:
            with suppress(OSError):  # Writing there may be what failed.
                click.echo(json.dumps({"error": message, "exit_code": exit_code}, indent=2))
        sys.exit(exit_code)


def _stop_gently(_signal: int, _frame: object) -> NoReturn:
    """Tasks in flight finish and are journaled. A second signal does not wait for them."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(INTERRUPTED))
    raise KeyboardInterrupt


@contextmanager
def reporting(as_json: bool) -> Iterator[Report]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a letter of some name.
        sys.stdout.reconfigure(errors="backslashreplace")
    report = Report(as_json, progress_display())
    logging.disable(logging.ERROR)  # Libraries log tracebacks for faults that we explain ourselves.
    before = {number: signal.signal(number, _stop_gently) for number in _STOP_SIGNALS}
    try:
        with notices.heard_by(report.tell):
            yield report
    except StreamqError as error:
        report.fail(str(error), error.exit_code)
    except BrokenPipeError:  # click ends quietly on it, as `| head` expects.
        raise
    except OSError as error:
        report.fail(str(os_failure(error, "")), 1)
    except MemoryError:
        report.fail("Out of memory. Run the same command with a lower --memory.", 1)
    except KeyboardInterrupt:
        report.fail("Interrupted. Run the same command again to continue.", INTERRUPTED)
    finally:
        report.progress.close()
        for number, handler in before.items():
            signal.signal(number, handler)


def forget_a_full_log() -> None:
    """On leaving, Python would try it again, and then exit with 120 whatever had happened."""
    try:
        if sys.stderr:
            sys.stderr.flush()
    except OSError:
        sys.stderr = None
