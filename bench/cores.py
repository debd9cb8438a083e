"""What limits a job on many cores, and how it gains from a second Dask worker.

The driver's user time cannot be spread over processes. Its system time, for syncing and reading
ahead, holds no lock and is left out. The threads' share of samples in which they hold the GIL is
measured if py-spy is on PATH.
"""

import os
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import psutil
from disk import settle
from full_size_model import stand_in
from jobs import STREAMQ
from peak_memory import measure
from support.cluster import Cluster
from tables import print_table

import streamq

SHAPE = {"predicts": False, "vocab_size": 512}
TARGETS = {"MLX": "mlx-4", "GGUF": "Q4_K_M", "compressed-tensors": "W4A16"}
# So that one worker takes about a minute, on a model that the page cache holds.
SLOW_PRESETS = ("IQ4_XS", "IQ2_M")


def _model(folder: Path, experts: int) -> Path:
    """Four layers have every kind of attention."""
    shape = SHAPE | {"num_hidden_layers": 4, "num_experts": experts}
    stand_in(folder / "headers", **shape).write(folder / "model")
    return folder / "model"


def _driver_share(source: Path, output: Path, options: dict[str, str]) -> float:
    """Of the CPU time between the first and the last piece."""
    times: list[tuple[float, float]] = []

    def note(stage: str, done: int, total: int) -> None:
        if stage == "writing" and done and (not times or done == total):
            children = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
            times.append((psutil.Process().cpu_times().user, children))

    with mock.patch.dict(os.environ, STREAMQ_PROCESSES="1"):
        streamq.quantize(source, output, restart=True, progress=note, **options)
    driver, workers = (last - first for first, last in zip(times[0], times[-1], strict=True))
    return driver / (driver + workers)


def _gil_share(command: list[object], folder: Path) -> float:
    """Of the worker threads' samples inside a task."""
    counts = []
    for kind in ("--gil", "--idle"):
        spy = ["py-spy", "record", kind, "--nonblocking", "--format", "raw", "-o", folder / "spy"]
        env = os.environ | {"STREAMQ_PROCESSES": "0"}
        subprocess.run([*map(str, [*spy, "--", *command])], env=env, capture_output=True)
        stacks = (line.rpartition(" ") for line in (folder / "spy").read_text().splitlines())
        counts.append(sum(int(count) for stack, _, count in stacks if "_execute" in stack))
    return counts[0] / counts[1]


def run(folder: Path) -> None:
    source, output, rows = _model(folder, experts=256), folder / "out", []
    for target, name in TARGETS.items():
        for method in ("search", "rtn"):
            options = {"method": method} | ({} if name == "mlx-4" else {"recipe": name})
            flags = [word for key, value in options.items() for word in (f"--{key}", value)]
            share = _driver_share(source, output, options)
            command = [*STREAMQ, "quantize", source, output, "--restart", *flags]
            held = f"{_gil_share(command, folder):.0%}" if shutil.which("py-spy") else ""
            rows.append([f"{target}, `{method}`", held, f"{share:.1%}", f"{1 / share:.0f}"])
    heads = [
        "Job",
        "Threads: holding the GIL",
        "Processes: the driver's share",
        "Cores it can feed",
    ]
    print_table(heads, rows)


def run_workers(folder: Path) -> None:
    """The two clusters take turns, since the machine's own speed drifts."""
    source = _model(folder, experts=512)
    stand_in(folder / "tiny", **SHAPE, num_hidden_layers=1, num_experts=32).write(folder / "small")

    def seconds(preset: str, workers: int) -> float:
        with tempfile.TemporaryDirectory(dir=folder) as own, Cluster(Path(own)) as cluster:
            for _ in range(workers):
                cluster.add_worker()
            options = [f"{own}/m.gguf", "--recipe", preset, "--restart"]
            options += ["--scheduler", cluster.address]
            measure([*STREAMQ, "quantize", folder / "small", *options])
            settle()
            return measure([*STREAMQ, "quantize", source, *options]).seconds

    rows = []
    for preset in SLOW_PRESETS:
        pairs = [(seconds(preset, 1), seconds(preset, 2)) for _ in range(3)]
        least, middle, most = sorted(one / two for one, two in pairs)
        times = (f"{statistics.median(each):.1f} s" for each in zip(*pairs, strict=True))
        rows.append([preset, *times, f"{middle:.2f}", f"{least:.2f} to {most:.2f}"])
    print_table(["Preset", "One worker", "Two workers", "Speed-up", "Range"], rows)
