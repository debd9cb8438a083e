"""Error feedback: beside the search, beside llmcompressor's GPTQ, and on a layer of real size.

All calibrate on the built-in text. KL divergence is measured on the second half of
STREAMQ_BENCH_TEXT, and on Python's manual. STREAMQ_BENCH_LLMCOMPRESSOR names a Python that has
llmcompressor.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import recipe_models
from codebooks import TEST_TOPICS
from jobs import MODEL as GRANITE
from peak_memory import measure
from tables import mebibytes, print_table
from tuning import MODEL as SMALL
from tuning import run_once, streamq_command

import streamq

UNTUNED = "HuggingFaceTB/SmolLM2-360M-Instruct"  # No constant was chosen on it.
JUDGED_TOKENS, PEER_TOKENS, LAYER_TOKENS = 4096, 16384, 64000
W4A16 = ("--recipe", "W4A16", "--group-size", 64)  # 128 does not divide SmolLM2's width.


class Case(NamedTuple):
    model: str
    output: str
    options: tuple[object, ...]
    tokens: int


CASES = [
    Case(SMALL, "135m-4-bit", ("--bits", 4), 32768),
    Case(SMALL, "135m-3-bit", ("--bits", 3), 65536),
    Case(UNTUNED, "360m-3-bit", ("--bits", 3), 16384),
    Case(GRANITE, "granite-3-bit", ("--bits", 3), 32768),
    Case(GRANITE, "granite-Q3_K_M.gguf", ("--recipe", "Q3_K_M"), 32768),
    Case(GRANITE, "granite-IQ2_M.gguf", ("--recipe", "IQ2_M"), 32768),
]
_PEER = """
import json, sys, torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM
source, tokens, output, dtype = sys.argv[1:]
rows = [{"input_ids": torch.tensor([row]), "attention_mask": torch.ones(1, len(row), dtype=int)}
        for row in json.load(open(tokens))]
scheme = preset_name_to_scheme("W4A16", ["Linear"])
scheme.weights.group_size = 64
model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
recipe = GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
loader = torch.utils.data.DataLoader(rows, batch_size=None)
oneshot(model=model, recipe=recipe, dataset=loader, processor=object())
model.save_pretrained(output, save_compressed=True)
"""


def _judged(model: str, outputs: Sequence[Path]) -> list[list[float]]:
    """Each output's KL divergence on each text. It is kept beside the first output."""
    whole, found = Path(os.environ["STREAMQ_BENCH_TEXT"]).read_text(), []
    texts = {"wiki": whole[len(whole) // 2 :], "manual": "\n".join(map(topics.get, TEST_TOPICS))}
    for name, text in texts.items():
        if not (kept := outputs[0].with_suffix(f".{name}.json")).exists():
            (file := kept.with_suffix(".txt")).write_text(text)
            options = ("--text", file, "--tokens", JUDGED_TOKENS, "--json")
            command = streamq_command("eval", model, *outputs, *options)
            kept.write_bytes(subprocess.check_output(list(map(str, command))))
        scored = json.loads(kept.read_text())["outputs"]
        found.append([output["scores"]["kl_divergence"] for output in scored])
    return [list(each) for each in zip(*found, strict=True)]


def case_row(folder: Path, case: Case) -> list[str]:
    ours, default = (folder / f"{method}-{case.output}" for method in ("gptq", "default"))
    options = (*case.options, "--workers", 1)
    run_once(streamq_command("quantize", case.model, default, *options), default)
    options += ("--method", "gptq", "--tokens", case.tokens)
    usage = run_once(streamq_command("quantize", case.model, ours, *options), ours)
    pairs = zip(*_judged(case.model, [ours, default]), strict=True)
    shares = [f"{own:.4f} / {other:.4f} = {own / other:.2f}" for own, other in pairs]
    time_taken = f"{usage['cpu_seconds']:.0f} s"
    return [case.output, f"{case.tokens:,}", *shares, time_taken, mebibytes(usage["peak_bytes"])]


def _lacks(*names: str) -> bool:
    if missing := [name for name in names if name not in os.environ]:
        print(f"Skipped: set {' and '.join(missing)}, as bench/feedback.py says.")
    return bool(missing)


def run(folder: Path) -> None:
    """What `folder` holds from an earlier run is not made again."""
    if not _lacks("STREAMQ_BENCH_TEXT"):
        folder.mkdir(parents=True, exist_ok=True)
        heads = ["Output", "Tokens", "WikiText", "Manual", "CPU time", "Peak RSS"]
        print_table(heads, [case_row(folder, case) for case in CASES])


def peer_commands(folder: Path) -> dict[Path, list[object]]:
    from streamq.api.planner import Planner
    from streamq.engine.runners.resources import Resources
    from streamq.planning.options import Options

    options = Options(SMALL, method="gptq", tokens=PEER_TOKENS)
    tokens = Planner(options, Resources()).as_ordered().rounding.tokens
    (file := folder / "tokens.json").write_text(json.dumps(tokens.tolist()))
    ours = {
        "gptq": ("--method", "gptq", "--tokens", PEER_TOKENS),
        "tune": ("--method", "tune", "--tokens", PEER_TOKENS, "--iters", 50),
        "search": ("--method", "search"),
    }
    found = {
        folder / name: streamq_command("quantize", SMALL, folder / name, *W4A16, "--workers", 1)
        + list(own)
        for name, own in ours.items()
    }
    for dtype in ("bfloat16", "float32"):  # Which is faster depends on the CPU.
        peer, output = os.environ["STREAMQ_BENCH_LLMCOMPRESSOR"], folder / f"llmcompressor-{dtype}"
        found[output] = [peer, "-c", _PEER, SMALL, file, output, dtype]
    return found


def run_peer(folder: Path) -> None:
    if _lacks("STREAMQ_BENCH_TEXT", "STREAMQ_BENCH_LLMCOMPRESSOR"):
        return
    folder.mkdir(parents=True, exist_ok=True)
    usages = {output: run_once(job, output) for output, job in peer_commands(folder).items()}
    print_table(
        ["Run", "WikiText", "Manual", "CPU time", "Peak RSS"],
        [
            [
                output.name,
                *(f"{divergence:.4f}" for divergence in scores),
                f"{usage['cpu_seconds']:.0f} s",
                mebibytes(usage["peak_bytes"]),
            ]
            for (output, usage), scores in zip(
                usages.items(), _judged(SMALL, [*usages]), strict=True
            )
        ],
    )


def run_layer(folder: Path) -> None:
    """A layer with a compressor and an indexer. It is killed as it writes, and run again."""
    source, text, output = folder / "layer", folder / "text.txt", folder / "out"
    shape = {"vocab_size": 4096, "compress_ratios": [4], "num_hash_layers": 0}
    recipe_models.deepseek_v4_flash(source, layers=1, headers_only=False, **shape)
    words = np.random.default_rng(0).integers(3, shape["vocab_size"], 2 * LAYER_TOKENS)
    text.write_text(" ".join(f"w{word}" for word in words))
    options = {"bits": 3, "method": "gptq", "text": text, "tokens": LAYER_TOKENS, "memory": "4GiB"}
    flags = [each for name, value in options.items() for each in (f"--{name}", value)]
    command = list(map(str, streamq_command("quantize", source, output, *flags)))
    plan, started = streamq.plan(source, **options), time.monotonic()
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    job = subprocess.Popen(command)
    while not any(output.glob(".streamq-work/*/gptq/layer-1")):  # The head's record.
        assert job.poll() is None
        time.sleep(0.05)
    job.send_signal(signal.SIGKILL)
    first = os.wait4(job.pid, 0)[2]
    resumed = measure(command)
    wall = time.monotonic() - started
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    peak = max(resumed.peak_bytes, first.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    assert streamq.verify(output, source=source).ok
    rows = {
        "Wall time": f"{wall:.0f} s, of which {resumed.seconds:.0f} s after the kill",
        "CPU time": f"{seconds:.0f} s; `plan` expected {plan.core_seconds:.0f} s",
        "For 43 layers": f"{43 * seconds / 3600:.1f} core-hours",
        "Peak RSS": f"{mebibytes(peak)}; `plan` expected {mebibytes(plan.memory_bytes)} at most",
    }
    print_table(["Figure", "Measured"], [list(row) for row in rows.items()])
