"""Runs a command, and measures its wall time and peak RSS."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# A child starts with its parent's peak on record, so a small process must stand between.
_GO_BETWEEN = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
seconds = time.perf_counter() - started
print(json.dumps([code, seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss]))
"""


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int  # Of the largest process. streamq starts no others.


def measured(command: Sequence[object]) -> list[str]:
    """A command that runs `command`, and prints what `ending_of` reads."""
    return [sys.executable, "-c", _GO_BETWEEN, *map(str, command)]


def ending_of(printed: str) -> tuple[int, Usage]:
    code, seconds, peak = json.loads(printed)
    return code, Usage(seconds, peak * (1 if sys.platform == "darwin" else 1024))


def measure(command: Sequence[object], env: Mapping[str, str] | None = None) -> Usage:
    ending = subprocess.run(
        measured(command),
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        check=True,
    )
    code, usage = ending_of(ending.stdout)
    if code:
        raise RuntimeError(f"{command} exited with {code}:\n{ending.stderr}")
    return usage
