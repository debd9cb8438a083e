"""One run of a job, watched from outside: its memory, its progress, and when to kill it."""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from peak_memory import ending_of, measured

import streamq

_TICK = 0.2
# `status` reads the whole journal, so a pause lasts this many times as long as the last look.
_PAUSE, _PAUSE_WHILE_RESUMING = 100, 10


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    resuming_seconds: float  # Until more was done than at the start. 0 for a new job.
    share: float  # Done at the end.


def watch(
    command: Sequence[object], output: Path, env: Mapping[str, str], kill_at: float = math.inf
) -> Run:
    """Sends SIGKILL once the share `kill_at` of the source is done."""
    before = _share_done(output)
    resuming, summed = math.inf if before else 0.0, 0
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            measured(command), stdout=subprocess.PIPE, stderr=log, env=os.environ | env, text=True
        ) as process,
    ):
        parent = psutil.Process(process.pid)
        started = next_look = time.monotonic()
        try:
            while process.poll() is None:
                summed = max(summed, _resident_bytes(parent))
                has_question = resuming == math.inf or kill_at < math.inf
                if has_question and (now := time.monotonic()) >= next_look:
                    cost = -time.thread_time()
                    share = _share_done(output)
                    cost += time.thread_time()
                    if share > before:
                        resuming = min(resuming, now - started)
                        if share >= kill_at:
                            break
                    pause = _PAUSE_WHILE_RESUMING if resuming == math.inf else _PAUSE
                    next_look = now + pause * cost
                time.sleep(_TICK)
        finally:
            _kill_children(parent)
        code, usage = ending_of(process.communicate()[0])
        if code and not (code == -signal.SIGKILL and _share_done(output) >= kill_at):
            log.seek(0)
            raise RuntimeError(f"{command} exited with {code}:\n{log.read()}")
    peak = max(summed, usage.peak_bytes)  # The sum is sampled; the largest process's is exact.
    return Run(usage.seconds, peak, min(resuming, usage.seconds), _share_done(output))


def _share_done(output: Path) -> float:
    try:
        status = streamq.status(output)
    except streamq.InputError:  # The job has not begun.
        return 0.0
    return status.source_bytes_done / max(1, status.source_bytes)


def _resident_bytes(parent: psutil.Process) -> int:
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(child.memory_info().rss for child in parent.children(recursive=True))
    return 0


def _kill_children(parent: psutil.Process) -> None:
    for child in parent.children(recursive=True) if parent.is_running() else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
