"""Peak memory of `calibrate` and `eval` on models, and on a layer, larger than the cap."""

import os
from pathlib import Path

import numpy as np
from generate_checkpoint import generate
from huggingface_hub import snapshot_download
from jobs import MODEL, STREAMQ
from peak_memory import measure
from tables import mebibytes, print_table

LIMITS = ["--memory", "1.5GiB", "--tokens", 4096]
WIDE = {"layers": 1, "experts": 256, "hidden": 2048, "width": 768, "vocabulary": 4096}


def run(folder: Path) -> None:
    if not (text := os.environ.get("STREAMQ_BENCH_TEXT")):
        print("Not run: set STREAMQ_BENCH_TEXT to a file of English text.")
        return
    words = folder / "words.txt"  # The generated model's tokenizer knows no others.
    words.write_text(" ".join(f"w{n}" for n in np.random.default_rng(0).integers(1, 1024, 5000)))
    granite = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    wide = generate(folder / "wide", **WIDE, num_experts_per_tok=8)
    rows = [
        _row("Granite", Path(granite), Path(text), folder / "granite"),
        _row("One layer of 256 experts", wide, words, folder / "wide-out"),
    ]
    print_table(["Model", "Size", "calibrate", "eval"], rows)


def _row(name: str, model: Path, text: Path, output: Path) -> list[str]:
    measure([*STREAMQ, "quantize", model, output, "--method", "rtn"])
    commands = (["calibrate", model, output.with_suffix(".gguf")], ["eval", model, output])
    usages = [measure([*STREAMQ, *command, "--text", text, *LIMITS]) for command in commands]
    size = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    return [name, mebibytes(size), *(mebibytes(usage.peak_bytes) for usage in usages)]
