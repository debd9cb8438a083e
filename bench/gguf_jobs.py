"""Granite to Q4_K_M and IQ2_M beside llama.cpp's converter and llama-quantize."""

import os
import shutil
import statistics
import sys
from pathlib import Path

from disk import COPY, copy_command, settle
from huggingface_hub import snapshot_download
from jobs import MODEL, STREAMQ
from peak_memory import Usage, measure
from support.cluster import Cluster
from tables import mebibytes, print_table

ROUNDS = 3
PRESET = "Q4_K_M"


def run(folder: Path) -> None:
    source_tree = Path(os.environ["STREAMQ_TEST_LLAMA_CPP"], "src")
    source, outputs, plain = _granite(), folder / "out", folder / "bf16.gguf"
    ours = [*STREAMQ, "quantize", source, outputs / "m.gguf", "--recipe", PRESET]
    ours += ["--memory", "512MiB"]
    convert = [sys.executable, source_tree / "convert_hf_to_gguf.py", source, "--outtype", "bf16"]

    def timed(command: list[object], env: dict[str, str] | None = None) -> Usage:
        shutil.rmtree(outputs, ignore_errors=True)
        outputs.mkdir()
        settle()
        return measure(command, env)

    rtn = [*ours, "--method", "rtn"]
    for command in (ours, rtn):  # Fills the page cache and the kernel cache.
        timed(command)
    usages = {
        "streamq": [timed(ours) for _ in range(ROUNDS)],
        "streamq, `rtn`": [timed(rtn) for _ in range(ROUNDS)],
        "streamq, first run (compiles)": [timed(ours, {"NUMBA_CACHE_DIR": str(folder / "cold")})],
        COPY: [timed(copy_command(source, outputs / "copy")) for _ in range(ROUNDS)],
    }
    steps = [
        timed([*convert, "--outfile", plain]),
        timed(["llama-quantize", plain, outputs / "m.gguf", PRESET, os.cpu_count()]),
    ]
    usages["`convert_hf_to_gguf.py`"], usages["`llama-quantize`"] = steps[:1], steps[1:]
    usages["Both"] = [Usage(sum(s.seconds for s in steps), max(s.peak_bytes for s in steps))]
    with Cluster(folder) as cluster:
        for name in ("One Dask worker", "Two Dask workers"):
            cluster.add_worker()
            turns = [timed([*rtn, "--scheduler", cluster.address]) for _ in range(ROUNDS + 1)]
            usages[name] = turns[1:]  # The first loads the kernels.
    seconds = {name: statistics.median(u.seconds for u in runs) for name, runs in usages.items()}
    print_table(
        ["Job", "Seconds", "Relative time", "Relative to `rtn`", "Peak RSS"],
        [
            [
                name,
                f"{seconds[name]:.1f}",
                f"{seconds[name] / seconds['streamq']:.1f}",
                f"{seconds[name] / seconds['streamq, `rtn`']:.1f}",
                mebibytes(max(usage.peak_bytes for usage in runs)),
            ]
            for name, runs in usages.items()
        ],
    )
    print(f"\nTwo workers over one: {seconds['One Dask worker'] / seconds['Two Dask workers']:.2f}")


def run_codebooks(folder: Path) -> None:
    if not (text := os.environ.get("STREAMQ_BENCH_TEXT")):
        print("Skipped: STREAMQ_BENCH_TEXT does not name a file of English text.")
        return
    source, plain, imatrix = _granite(), folder / "bf16.gguf", folder / "imatrix.gguf"
    measure([*STREAMQ, "quantize", source, plain, "--recipe", "BF16"])
    measure([*STREAMQ, "calibrate", source, imatrix, "--text", text, "--tokens", 2048])
    output = folder / "m.gguf"
    ours = [*STREAMQ, "quantize", source, output, "--recipe", "IQ2_M", "--memory", "512MiB"]
    cold = {"NUMBA_CACHE_DIR": str(folder / "cold")}
    theirs = ["llama-quantize", "--imatrix", imatrix, plain, folder / "their.gguf", "IQ2_M"]
    usages = {}
    for name, command in {
        "streamq, first run (compiles)": [*ours, "--restart"],
        "streamq": [*ours, "--restart"],
        "streamq, with the imatrix": [*ours, "--restart", "--imatrix", imatrix],
        "`llama-quantize`, with the imatrix": [*theirs, os.cpu_count()],
    }.items():
        settle()
        usages[name] = measure(command, cold)
    rows = [
        [
            name,
            f"{u.seconds:.1f}",
            f"{u.seconds / usages['streamq'].seconds:.1f}",
            mebibytes(u.peak_bytes),
        ]
        for name, u in usages.items()
    ]
    print_table(["Job", "Seconds", "Relative time", "Peak RSS"], rows)


def _granite() -> str:
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
