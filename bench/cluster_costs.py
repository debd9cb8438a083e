"""What a huge plan costs the driver, and what one task costs the driver and the scheduler."""

from pathlib import Path
from unittest import mock

import psutil
from generate_checkpoint import generate
from jobs import STREAMQ
from peak_memory import measure
from support.cluster import Cluster
from tables import mebibytes, print_table

import streamq
from streamq.engine import tasks

LAYERS = 258  # Of 256 tiny experts: over 200,000 tensors, and a piece for each.
PIECES_IN_REAL_TASK = 8  # 64 MiB in pieces of 8 MiB.


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def run(folder: Path) -> None:
    huge = generate(folder / "huge", layers=LAYERS, hidden=64, headers_only=True)
    small = generate(folder / "small", layers=26, hidden=64, headers_only=True)
    with Cluster(folder) as cluster:
        cluster.add_worker()
        cluster.add_worker()
        usage = measure(
            [*STREAMQ, "quantize", huge, folder / "out", "--scheduler", cluster.address]
        )

        processes = psutil.Process(cluster.scheduler.pid), psutil.Process()
        before = list(map(cpu_seconds, processes))
        with mock.patch.object(tasks, "MOST_PIECES_IN_TASK", PIECES_IN_REAL_TASK):
            result = streamq.quantize(small, folder / "tasks", client=cluster.client)
        count = result.pieces / PIECES_IN_REAL_TASK
        scheduler, driver = (
            (cpu_seconds(process) - start) / count
            for process, start in zip(processes, before, strict=True)
        )
    pieces = streamq.plan(huge).pieces
    print_table(
        ["Measure", "Value"],
        [
            [f"Driver's peak RSS, {pieces:,} pieces", mebibytes(usage.peak_bytes)],
            ["That job's wall time", f"{usage.seconds:.0f} s"],
            [f"Scheduler's CPU per task, over {count:,.0f} tasks", f"{1000 * scheduler:.1f} ms"],
            ["Driver's CPU per task, planning and manifest included", f"{1000 * driver:.1f} ms"],
        ],
    )
