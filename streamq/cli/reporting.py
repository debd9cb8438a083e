"""How every command ends: its result on stdout, or its error on stderr, and its exit code."""

import dataclasses
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import click

from streamq.cli.progress import ProgressDisplay, progress_display
from streamq.cli.rendering import printable, render
from streamq.errors import StreamqError

INTERRUPTED = 130
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclasses.dataclass(frozen=True)
class Report:
    as_json: bool
    progress: ProgressDisplay

    def show(self, result: Any, as_text: Callable[[Any], Iterable[str]] = render) -> None:
        self.progress.close()
        if self.as_json:
            click.echo(json.dumps(dataclasses.asdict(result), indent=2))
        else:
            click.echo("\n".join(map(printable, as_text(result))))

    def warn(self, warnings: list[str]) -> None:
        """For a command whose standard output is meant for a file."""
        self.progress.close()
        for warning in [] if self.as_json else warnings:
            click.echo(printable(f"warning: {warning}"), err=True)

    def fail(self, message: str, exit_code: int) -> NoReturn:
        self.progress.close()
        with suppress(OSError):  # A full log must not hide the exit code, or the JSON.
            click.echo("streamq: " + "\n".join(map(printable, message.split("\n"))), err=True)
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
        yield report
    except StreamqError as error:
        report.fail(str(error), error.exit_code)
    except BrokenPipeError:  # click ends quietly on it, as `| head` expects.
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        report.fail(f"{place}{error.strerror or error}. Mend that, then run the command again.", 1)
    except MemoryError:
        report.fail("Out of memory. Run the same command with a lower --memory.", 1)
    except KeyboardInterrupt:
        report.fail("Interrupted. Run the same command again to continue.", INTERRUPTED)
    finally:
        report.progress.close()
        for number, handler in before.items():
            signal.signal(number, handler)
