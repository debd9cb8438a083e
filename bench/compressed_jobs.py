"""W4A16 on a 256-expert model, beside llmcompressor's and auto-round's model-free modes.

llmcompressor's pins conflict with ours, so STREAMQ_BENCH_LLMCOMPRESSOR names the interpreter of an
environment that has it.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from disk import COPY, copy_command, settle
from generate_checkpoint import generate
from peak_memory import Usage, measure
from tables import mebibytes, print_table

MODEL = {"experts": 256, "hidden": 2048, "width": 512, "vocabulary": 32_000, "shard_size": 2**30}
TINY = {"experts": 2, "hidden": 128, "width": 128}
ROUNDS = 3
_INTERPRETER = "STREAMQ_BENCH_LLMCOMPRESSOR"
_FIRST_RUN = "streamq, first run (compiles)"
MODEL_FREE_PTQ = """
import sys
from llmcompressor import model_free_ptq
ignore = ["lm_head", "re:.*embed_tokens", "re:.*mlp.gate$", "re:.*block_sparse_moe"]
model_free_ptq(*sys.argv[1:], scheme="W4A16", ignore=ignore, device="cpu")
"""


def commands(source: Path, output: Path) -> dict[str, list[str | Path]]:
    ours = "--to compressed-tensors --recipe W4A16 --memory 512MiB --method"
    streamq = [sys.executable, "-m", "streamq", "quantize", source, output, *ours.split()]
    theirs = (
        "--model_free --scheme W4A16 --disable_opt_rtn --disable_torch_compile "
        "--format auto_round --device cpu"
    )
    auto_round = [sys.executable, "-m", "auto_round", "--model", source, "--output_dir", output]
    found: dict[str, list[str | Path]] = {
        "streamq": [*streamq, "rtn"],
        "streamq, `search`": [*streamq, "search"],
        _FIRST_RUN: ["env", f"NUMBA_CACHE_DIR={output}-kernels", *streamq, "rtn"],
        COPY: copy_command(source, output),
        "`auto-round --model_free`": [*auto_round, *theirs.split()],
    }
    if interpreter := os.environ.get(_INTERPRETER):
        found["`model_free_ptq`"] = [interpreter, "-c", MODEL_FREE_PTQ, source, output]
    return found


def import_seconds(command: list[str | Path]) -> float:
    """By Python's own count over a whole job, which sees late imports and child processes too."""
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    log = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
    return sum(map(int, re.findall(r"import time: +(\d+) \|", log))) / 1e6


def run(folder: Path) -> None:
    if not os.environ.get(_INTERPRETER):
        print(f"Without `model_free_ptq`: set {_INTERPRETER} to a python that has llmcompressor.\n")
    source, tiny = generate(folder / "model", **MODEL), generate(folder / "tiny", **TINY)
    output = folder / "out"
    contenders, short = commands(source, output), commands(tiny, output)
    usages: dict[str, list[Usage]] = {name: [] for name in contenders}
    imports: dict[str, list[float]] = {name: [] for name in contenders}

    def clear() -> None:
        for path in (output, f"{output}-kernels"):
            shutil.rmtree(path, ignore_errors=True)
        settle()

    for command in (*short.values(), contenders["streamq"]):  # Fills every cache.
        clear()
        measure(command)
    for _ in range(ROUNDS):
        for name, command in contenders.items():
            clear()
            imports[name].append(import_seconds(short[name]))
            clear()
            usages[name].append(measure(command))

    seconds = {name: [usage.seconds for usage in runs] for name, runs in usages.items()}
    whole = {name: statistics.median(times) for name, times in seconds.items()}
    net = {name: whole[name] - statistics.median(imports[name]) for name in whole}
    size = sum(file.stat().st_size for file in source.glob("*.safetensors"))
    print(f"{size / 1e9:.2f} GB, {MODEL['experts']} experts. RSS is that of the largest process.\n")
    print_table(
        ["Job", "Median", "Range", "Relative time", "Imports", "Without imports", "Peak RSS"],
        [
            [
                name,
                f"{whole[name]:.1f} s",
                f"{min(times):.1f} to {max(times):.1f} s",
                f"{whole[name] / whole['streamq']:.1f}",
                f"{whole[name] - net[name]:.1f} s",
                f"{net[name] / net['streamq']:.1f}",
                mebibytes(max(usage.peak_bytes for usage in usages[name])),
            ]
            for name, times in seconds.items()
        ],
    )
