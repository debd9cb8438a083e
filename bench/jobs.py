"""The whole Granite job, beside mlx_lm.convert and beside copying the source."""

import shutil
import statistics
import sys
from pathlib import Path

from disk import CAN_EVICT, COPY, READ, copy_command, evict, read_command, settle
from huggingface_hub import snapshot_download
from peak_memory import Usage, measure
from tables import mebibytes, print_table

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROUNDS = 5
STREAMQ = [sys.executable, "-m", "streamq"]


def run(folder: Path) -> None:
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.md"])
    output, store, cold = folder / "out", folder / "out.zarr", folder / "kernels"
    options = ["--bits", "4", "--memory", "512MiB"]
    ours = [*STREAMQ, "quantize", source, output, *options]
    rtn = ["--method", "rtn"]
    convert = [sys.executable, "-m", "mlx_lm", "convert", "-q"]
    contenders = {
        "streamq": (ours, {}),
        "streamq, first run (compiles)": (ours, {"NUMBA_CACHE_DIR": str(cold)}),
        "streamq, `rtn`": ([*ours, *rtn], {}),
        "streamq, `rtn` to zarr": ([*STREAMQ, "quantize", source, store, *options, *rtn], {}),
        COPY: (copy_command(source, output), {}),
        "`mlx_lm.convert -q`": ([*convert, "--hf-path", source, "--mlx-path", output], {}),
    }
    from_disk = {
        "From disk: streamq": ours,
        "From disk: streamq, `rtn`": [*ours, *rtn],
        f"From disk: {COPY}": copy_command(source, output),
        f"From disk: {READ.lower()}": read_command(source),
    }
    if CAN_EVICT:
        contenders |= {name: (command, {}) for name, command in from_disk.items()}
    measure(ours)  # Fills the page cache and the kernel cache.
    usages: dict[str, list[Usage]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, (command, env) in contenders.items():
            for path in (output, store, cold):
                shutil.rmtree(path, ignore_errors=True)
            if name in from_disk:
                evict(source)
            else:
                settle()
            usages[name].append(measure(command, env))

    seconds = {name: [usage.seconds for usage in runs] for name, runs in usages.items()}
    print_table(
        ["Job", "Median", "Range", "Relative time", "Peak RSS"],
        [
            [
                name,
                f"{statistics.median(times):.1f} s",
                f"{min(times):.1f} to {max(times):.1f} s",
                f"{statistics.median(times) / statistics.median(seconds['streamq']):.1f}",
                mebibytes(max(usage.peak_bytes for usage in usages[name])),
            ]
            for name, times in seconds.items()
        ],
    )
    helps = [measure([*STREAMQ, "--help"]).seconds for _ in range(ROUNDS)]
    print(f"\n`streamq --help`: {statistics.median(helps):.2f} s")
