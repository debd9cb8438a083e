"""A 160 GB model from a URL to Q2_K in 1 GiB, killed twice, then verified and run in llama.cpp.

Its rate is held against that of one layer. That job has a tiny vocabulary, since an embedding and
a head would be a quarter of it and are under 1% of the whole. Start-up, which is timed on a
miniature, is taken off the one layer's time. Nothing is taken off the whole model's.
"""

import argparse
import math
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from full_size_model import CONFIG, stand_in
from jobs import STREAMQ
from loopback import serving
from peak_memory import measure
from pooled_weights import PooledServer, PooledWeights
from tables import mebibytes, print_table
from watched_job import Run, watch

KILLS = (1 / 3, 2 / 3)
MEMORY = ["--memory", "1GiB"]
ONE_LAYER = {"predicts": False, "num_hidden_layers": 1, "vocab_size": 512}
MINIATURE = ONE_LAYER | {"num_experts": 16, "hidden_size": 256, "moe_intermediate_size": 256}
LLAMA_OPTIONS = [
    "-p",
    "Hi",
    "-c",
    "256",
    "--no-repack",
    "--fit",
    "off",
]  # Repacking copies into RAM.
ONE_TOKEN = ["-n", "1", "--temp", "0", "--ignore-eos", "-no-cnv", "--no-display-prompt"]
ONE_TOKEN += ["--no-warmup"]  # It would run every expert.


class Job(NamedTuple):
    runs: list[Run]
    output: Path
    source_bytes: int
    fetched_bytes: int

    @property
    def seconds(self) -> float:
        return sum(run.seconds for run in self.runs)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, key in {"layers": "num_hidden_layers", "experts": "num_experts"}.items():
        parser.add_argument(f"--{name}", type=int, default=CONFIG[key], help="of full-size")
    parser.add_argument("--no-mtp", action="store_true", help="full-size has no prediction layer")


def run(folder: Path, arguments: argparse.Namespace) -> None:
    if not all(map(shutil.which, ("llama-completion", "llama-results"))):
        print("Not run: it needs llama-completion and llama-results.")
        return
    experts = {"num_experts": arguments.experts}
    predicts = {"predicts": not arguments.no_mtp}
    # Four layers have every kind of tensor, so this compiles every kernel.
    trial = _quantize(stand_in(folder / "trial", **MINIATURE | predicts | {"num_hidden_layers": 4}))
    try:
        _llama("llama-completion", trial.output, *ONE_TOKEN)
    except RuntimeError as error:  # Better now than after the whole job.
        error.add_note("Build 9222 cannot load this model's prediction layer: add --no-mtp.")
        raise
    start_up = _quantize(stand_in(folder / "miniature", **MINIATURE)).seconds
    small = _quantize(stand_in(folder / "layer", **ONE_LAYER, **experts))
    print(f"One layer: {small.seconds:.1f} s, of which {start_up:.1f} s is start-up.", flush=True)
    weights = stand_in(folder / "whole", num_hidden_layers=arguments.layers, **experts | predicts)
    whole = _quantize(weights, KILLS)

    columns = [_column(small, start_up), _column(whole, 0)]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    ratio = _rate(whole, 0) / _rate(small, start_up)
    print()
    print_table(
        ["", "One layer", f"{arguments.layers} layers"],
        [*rows, ["Rate over the one layer's", "", f"{ratio:.2f}"]],
    )
    verified = measure([*STREAMQ, "verify", whole.output, *MEMORY])
    print(f"\nVerified in {verified.seconds:.1f} s and {mebibytes(verified.peak_bytes)}.")
    if arguments.layers < CONFIG["full_attention_interval"]:
        print("Not run in llama.cpp, which aborts on a model with no layer of full attention.")
    else:
        _run_in_llama_cpp(whole.output, folder / "logits.gguf")


def _quantize(weights: PooledWeights, kills: Sequence[float] = ()) -> Job:
    source, server, runs = weights.folder, PooledServer(weights), []
    output = source.with_name(f"{source.name}-out") / "out.gguf"
    output.parent.mkdir()
    # The spool goes on the real disk, and no estimate comes from the user's cache or stays there.
    env = {"TMPDIR": str(source.parent), "XDG_CACHE_HOME": str(source.parent / "cache")}
    with serving(server, source.name) as url:
        command = [*STREAMQ, "quantize", url, output, "--recipe", "Q2_K", *MEMORY]
        for share in (*kills, math.inf):
            runs.append(last := watch(command, output, env, share))
            if kills:
                print(f"Run {len(runs)}: to {last.share:.0%} in {last.seconds:.1f} s.", flush=True)
            if last.share == 1:
                break
    size = sum(file.stat().st_size for file in source.glob("*.safetensors"))
    return Job(runs, output, size, server.sent)


def _rate(job: Job, start_up: float) -> float:
    return job.source_bytes / (job.seconds - start_up)


def _column(job: Job, start_up: float) -> dict[str, str]:
    killed, resumed = job.runs[:-1], job.runs[1:]
    return {
        "Source": f"{job.source_bytes / 1e9:.2f} GB",
        "Output": f"{job.output.stat().st_size / 1e9:.2f} GB",
        "Killed at": ", ".join(f"{run.share:.0%}" for run in killed),
        "Wall time in all": f"{job.seconds:,.1f} s",
        "From a restart to new work": ", ".join(f"{r.resuming_seconds:.1f} s" for r in resumed),
        "Peak RSS": mebibytes(max(run.peak_bytes for run in job.runs)),
        "Fetched over the source's size": f"{job.fetched_bytes / job.source_bytes:.2f}",
        "Rate": f"{_rate(job, start_up) / 1e6:,.0f} MB/s",
    }


def _run_in_llama_cpp(model: Path, results: Path) -> None:
    from gguf import GGUFReader  # Other benchmarks run without it.

    started = time.monotonic()
    token = _llama("llama-completion", model, *ONE_TOKEN).strip()
    print(f"llama.cpp gave the token {token!r} in {time.monotonic() - started:.1f} s.", flush=True)
    # Sampling picks a token even from NaN.
    _llama("llama-results", model, "-o", results)
    found = {tensor.name: tensor.data for tensor in GGUFReader(results).tensors}
    logits = found["logits"].reshape(found["tokens"].size, -1)
    # ggml rounds a state of NaN to zeros before a quantized head, so the logits are then equal.
    if not (np.isfinite(logits).all() and logits.std(axis=1).all()):
        raise RuntimeError(f"llama.cpp's logits are not finite, or all equal: {logits}")
    print(f"Its {logits.size:,} logits are finite, from {logits.min():.1f} to {logits.max():.1f}.")


def _llama(program: str, model: Path, *options: object) -> str:
    command = [program, "-m", str(model), *LLAMA_OPTIONS, *map(str, options)]
    ending = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if ending.returncode:
        raise RuntimeError(f"{command} exited with {ending.returncode}:\n{ending.stderr[-4000:]}")
    return ending.stdout
