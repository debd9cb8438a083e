"""Granite to Q4_K_M beside llama.cpp's converter and llama-quantize: speed, scaling and quality."""

import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from jobs import MODEL, STREAMQ
from peak_memory import Usage, measure
from support.cluster import Cluster
from tables import mebibytes, print_table

ROUNDS = 3
PRESET = "Q4_K_M"
CONTEXT, CALIBRATION_CHUNKS, EVALUATION_CHUNKS = 512, 8, 16


def run_speed(folder: Path) -> None:
    if not (source_tree := _needed("STREAMQ_BENCH_LLAMA_CPP", "llama.cpp's source tree")):
        return
    source, outputs, plain = _granite(), folder / "out", folder / "bf16.gguf"
    ours = [*STREAMQ, "quantize", source, outputs / "m.gguf", "--recipe", PRESET]
    ours += ["--memory", "512MiB"]
    convert = [sys.executable, source_tree / "convert_hf_to_gguf.py", source, "--outtype", "bf16"]

    def timed(command: list[object], env: dict[str, str] | None = None) -> Usage:
        shutil.rmtree(outputs, ignore_errors=True)
        outputs.mkdir()
        os.sync()
        return measure(command, env)

    timed(ours)  # Fills the page cache and the kernel cache.
    usages = {
        "streamq": [timed(ours) for _ in range(ROUNDS)],
        "streamq, first run (compiles)": [timed(ours, {"NUMBA_CACHE_DIR": str(folder / "cold")})],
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
            turns = [timed([*ours, "--scheduler", cluster.address]) for _ in range(ROUNDS + 1)]
            usages[name] = turns[1:]  # The first loads the kernels.
    seconds = {name: statistics.median(u.seconds for u in runs) for name, runs in usages.items()}
    print_table(
        ["Job", "Seconds", "Times streamq's", "Peak RSS"],
        [
            [
                name,
                f"{seconds[name]:.1f}",
                f"{seconds[name] / seconds['streamq']:.1f}",
                mebibytes(max(usage.peak_bytes for usage in runs)),
            ]
            for name, runs in usages.items()
        ],
    )
    print(f"\nTwo workers over one: {seconds['One Dask worker'] / seconds['Two Dask workers']:.2f}")


def run_quality(folder: Path) -> None:
    if not (text_file := _needed("STREAMQ_BENCH_TEXT", "a file of English text")):
        return
    text, source = text_file.read_text(), _granite()
    calibration, evaluation = folder / "first.txt", folder / "second.txt"
    calibration.write_text(text[: len(text) // 2])
    evaluation.write_text(text[len(text) // 2 :])
    plain, imatrix, logits = folder / "plain.gguf", folder / "imatrix.gguf", folder / "logits"
    _output([*STREAMQ, "quantize", source, plain, "--recipe", "F32"])
    window = ["-c", CONTEXT, "-b", CONTEXT]
    _output(
        [
            "llama-imatrix",
            "-m",
            plain,
            "-f",
            calibration,
            "-o",
            imatrix,
            *window,
            "--chunks",
            CALIBRATION_CHUNKS,
            "--no-ppl",
        ]
    )
    evaluate = ["llama-perplexity", *window, "--kl-divergence-base", logits, "-m"]
    _output([*evaluate, plain, "-f", evaluation, "--chunks", EVALUATION_CHUNKS])

    def divergence(model: Path) -> tuple[float, float]:
        found = re.search(
            r"Mean +KLD: +(\S+) ± +(\S+)", _output([*evaluate, model, "--kl-divergence"])
        )
        return float(found[1]), float(found[2])

    rows = []
    for name, option in (("With the imatrix", ["--imatrix", imatrix]), ("Without", [])):
        ours, theirs = folder / "ours.gguf", folder / "theirs.gguf"
        _output([*STREAMQ, "quantize", source, ours, "--recipe", PRESET, "--restart", *option])
        _output(["llama-quantize", *option, plain, theirs, PRESET])
        both = divergence(ours), divergence(theirs)
        rows.append(
            [
                name,
                *("{:.4f} ± {:.4f}".format(*each) for each in both),
                f"{both[0][0] / both[1][0]:.3f}",
            ]
        )
    print_table(["KL divergence", "streamq", "`llama-quantize`", "Ratio"], rows)


def _granite() -> str:
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def _needed(variable: str, what: str) -> Path | None:
    if variable not in os.environ:
        print(f"Skipped: {variable} does not name {what}.")
        return None
    return Path(os.environ[variable])


def _output(command: list[object]) -> str:
    ending = subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, errors="replace"
    )
    return ending.stdout + ending.stderr
