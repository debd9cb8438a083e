"""Tuned rounding on SmolLM2-135M, beside the `auto-round` package and `--method search`.

Both tuners get the same 16 windows of 512 tokens from the first half of STREAMQ_BENCH_TEXT, and
take 50 steps of one window. KL divergence is measured on the second half.
"""

import argparse
import json
import os
import resource
import sys
from collections.abc import Sequence
from pathlib import Path

from peak_memory import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW, ITERS = 16, 512, 50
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


def peer_command(source: str, text: Path, output: Path, scheme: str) -> list[object]:
    options = {"nsamples": WINDOWS, "seqlen": WINDOW, "iters": ITERS, **PEER_SCHEMES[scheme]}
    return [sys.executable, "-c", _PEER, source, text, output, json.dumps(options)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, required=True)
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    arguments.keep.mkdir(exist_ok=True)
    for scheme in PEER_SCHEMES:
        output = arguments.keep / f"{scheme}-auto-round"
        text = Path(os.environ["STREAMQ_BENCH_TEXT"])
        print(run_once(peer_command(arguments.model, text, output, scheme), output), flush=True)
