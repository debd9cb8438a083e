"""Tuned rounding on SmolLM2-135M, beside the `auto-round` package and `--method search`.

Both tuners get the same 16 windows of 512 tokens from the first half of STREAMQ_BENCH_TEXT, and
take 50 steps of one window. KL divergence is measured on the second half.
"""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from peak_memory import measure
from tables import mebibytes, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW, ITERS = 16, 512, 50
HELD_OUT_TOKENS = 4096
IMATRIX = "imatrix.gguf"
OUR_SCHEMES = {"int4": ("--recipe", "W4A16", "--group-size", 64), "mxfp4": ("--recipe", "MXFP4A16")}
PEER_SCHEMES = {
    "int4": {"scheme": "W4A16", "group_size": 64},
    "mxfp4": {"scheme": "MXFP4", "act_bits": 16},
}
# Leaves the decoded weights as a plain checkpoint. The package computes in BF16 by default.
_PEER = """
import json, sys, torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer
source, text, output, options = *sys.argv[1:4], json.loads(sys.argv[4])
tokenizer = AutoTokenizer.from_pretrained(source)
count = options["nsamples"] * options["seqlen"]
ids = tokenizer(open(text).read(16 * count), add_special_tokens=False).input_ids[:count]
windows = list(torch.tensor(ids).view(-1, 1, options["seqlen"]))
model, _ = AutoRound(
    AutoModelForCausalLM.from_pretrained(source), tokenizer, dataset=windows, batch_size=1,
    device_map="cpu", enable_torch_compile=False, **options
).quantize()
model.save_pretrained(output)
tokenizer.save_pretrained(output)
"""


def run_once(command: Sequence[object], output: Path) -> dict[str, float]:
    """CPU seconds and peak RSS, which are kept beside the output."""
    kept = output.with_suffix(".json")
    if not kept.exists():
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        usage = measure(command, {"OMP_NUM_THREADS": "1"})
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        kept.write_text(json.dumps({"cpu_seconds": seconds, "peak_bytes": usage.peak_bytes}))
    return json.loads(kept.read_text())


def peer_command(text: Path, output: Path, scheme: str) -> list[object]:
    options = {"nsamples": WINDOWS, "seqlen": WINDOW, "iters": ITERS, **PEER_SCHEMES[scheme]}
    return [sys.executable, "-c", _PEER, MODEL, text, output, json.dumps(options)]


def streamq_command(*arguments: object) -> list[object]:
    return [sys.executable, "-m", "streamq", *arguments]


def commands(text: Path, folder: Path, scheme: str) -> dict[Path, list[object]]:
    """By output. Every one leaves the embedding and the head as they are."""
    sample = ("--text", text, "--tokens", WINDOWS * WINDOW)
    options = {
        "tune": ("--iters", ITERS, *sample),
        "calibrated": ("--method", "search", "--imatrix", folder / IMATRIX),
        "search": ("--method", "search"),
        "rtn": ("--method", "rtn"),
    }
    found = {}
    for method, own in options.items():
        output = folder / f"{scheme}-{method}"
        shared = ("--to", "compressed-tensors", *OUR_SCHEMES[scheme], "--workers", 1)
        found[output] = streamq_command("quantize", MODEL, output, *shared, *own)
    output = folder / f"{scheme}-auto-round"
    return found | {output: peer_command(text, output, scheme)}


def run(folder: Path) -> None:
    """What `folder` holds from an earlier run is not made again."""
    if "STREAMQ_BENCH_TEXT" not in os.environ:
        print("Skipped: set STREAMQ_BENCH_TEXT to a text, such as WikiText-2's validation set.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    whole = Path(os.environ["STREAMQ_BENCH_TEXT"]).read_text()
    text, held_out = folder / "first-half.txt", folder / "second-half.txt"
    text.write_text(whole[: len(whole) // 2])
    held_out.write_text(whole[len(whole) // 2 :])
    sample = ("--text", text, "--tokens", WINDOWS * WINDOW, "--workers", 1)
    jobs = {folder / IMATRIX: streamq_command("calibrate", MODEL, folder / IMATRIX, *sample)}
    for scheme in OUR_SCHEMES:
        jobs |= commands(text, folder, scheme)
    usages = {output: run_once(job, output) for output, job in jobs.items()}

    outputs = [output for output in usages if output.name != IMATRIX]
    options = ("--text", held_out, "--tokens", HELD_OUT_TOKENS, "--json")
    command = streamq_command("eval", MODEL, *outputs, *options)
    found = json.loads(subprocess.check_output(list(map(str, command))))["outputs"]
    scores = {output: own["scores"] for output, own in zip(outputs, found, strict=True)}
    print_table(
        ["Run", "KL divergence", "CPU time", "Peak RSS"],
        [
            [
                output.stem,
                f"{own['kl_divergence']:.4f} ± {own['kl_standard_error']:.4f}" if own else "",
                f"{usage['cpu_seconds']:.0f} s",
                mebibytes(usage["peak_bytes"]),
            ]
            for output, usage in usages.items()
            for own in [scores.get(output)]
        ],
    )
