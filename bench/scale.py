"""A 256-expert model larger than RAM against one a tenth of its size, both cold from disk."""

import shutil
import statistics
from pathlib import Path

import psutil
from disk import CAN_EVICT, READ, evict, read_command
from generate_checkpoint import generate
from jobs import STREAMQ
from peak_memory import measure
from tables import mebibytes, print_table

LAYERS = (1, 10)  # Each is 3.2 GB.
ROUNDS = 3
DISK_NEEDED = 46 * 10**9


def run(folder: Path) -> None:
    if not CAN_EVICT or shutil.disk_usage(folder).free < DISK_NEEDED:
        print(f"Not run: it needs Linux, to empty the page cache, and {DISK_NEEDED:,} bytes free.")
        return
    sizes = {"experts": 256, "hidden": 2048, "width": 1024, "vocabulary": 4096}
    models = [generate(folder / f"model-{n}", layers=n, **sizes) for n in LAYERS]
    output, rows, results = folder / "out", [], []
    measure([*STREAMQ, "quantize", generate(folder / "warm-up"), output])
    usages, reads = ({model: [] for model in models} for _ in range(2))
    for _ in range(ROUNDS):
        for model in models:
            shutil.rmtree(output)
            evict(model)
            reads[model].append(measure(read_command(model)).seconds)
            evict(model)
            usages[model].append(
                measure([*STREAMQ, "quantize", model, output, "--memory", "512MiB"])
            )
    measure([*STREAMQ, "verify", output])
    for model in models:
        gigabytes = sum(file.stat().st_size for file in model.iterdir()) / 1e9
        rates = sorted(usage.seconds / gigabytes for usage in usages[model])
        rate, peak = statistics.median(rates), max(usage.peak_bytes for usage in usages[model])
        results.append((rate, peak))
        spread = f"{rates[0]:.2f} to {rates[-1]:.2f}"
        rows.append(
            [
                f"{gigabytes:.1f} GB",
                f"{rate * gigabytes:.1f} s",
                f"{rate:.2f}",
                spread,
                mebibytes(peak),
                f"{statistics.median(reads[model]):.1f} s",
            ]
        )
    (small_rate, small_peak), (rate, peak) = results
    rows.append(
        ["Large over small", "", f"{rate / small_rate:.2f}", "", f"{peak / small_peak:.2f}", ""]
    )
    print_table(["Source", "Median", "Seconds per GB", "Range", "Peak RSS", READ], rows)
    print(f"\nRAM: {psutil.virtual_memory().total / 1e9:.1f} GB")
