"""Granite in the IQ presets beside llama-quantize's files and the budget, in llama-perplexity."""

import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

from jobs import MODEL
from tables import print_table

import streamq

PRESETS = ("IQ1_M", "IQ2_XS", "IQ2_M", "IQ3_XXS")
BUDGETS = ("IQ2_XXS", "IQ2_M", "IQ3_XXS")
TEST_TOPICS = ("execmodel", "naming", "exceptions", "assignment")  # Of Python's manual.
CALIBRATION_CHUNKS, TEST_CHUNKS = 24, 10  # Of 512 tokens.


class Files:
    """A folder in which each file is made once, so that a run can resume."""

    def __init__(self, folder: Path, text: str) -> None:
        self.folder = folder
        (folder / "calibration.txt").write_text(text[: len(text) // 2])
        (folder / "test.txt").write_text("\n".join(topics[name] for name in TEST_TOPICS))
        self.plain = self.ours("bf16", recipe="BF16")
        calibration = "-f", folder / "calibration.txt", "--chunks", CALIBRATION_CHUNKS
        self.imatrix = self._made(
            "imatrix.gguf",
            lambda file: _run("llama-imatrix", "-m", self.plain, *calibration, "-o", file),
        )
        test = "-f", folder / "test.txt", "--chunks", TEST_CHUNKS, "--kl-divergence-base"
        self._logits = self._made(
            "logits", lambda file: _run("llama-perplexity", "-m", self.plain, *test, file)
        )

    def ours(self, name: str, **options: object) -> Path:
        streamq.quantize(MODEL, self.folder / f"{name}.gguf", **options)
        return self.folder / f"{name}.gguf"

    def theirs(self, preset: str) -> Path:
        command = "llama-quantize", "--imatrix", self.imatrix, self.plain
        return self._made(f"their-{preset}.gguf", lambda file: _run(*command, file, preset))

    def divergence(self, model: Path) -> float:
        command = "-m", model, "--kl-divergence", "--kl-divergence-base", self._logits
        log = self._made(
            f"{model.name}.log", lambda file: file.write_text(_run("llama-perplexity", *command))
        )
        return float(re.search(r"Mean +KLD: +([\d.]+)", log.read_text())[1])

    def _made(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (file := self.folder / name).exists():
            make(partial := self.folder / f"partial-{name}")
            partial.rename(file)
        return file


def run(folder: Path) -> None:
    if not (text := os.environ.get("STREAMQ_BENCH_TEXT")):
        print("Skipped: STREAMQ_BENCH_TEXT does not name a file of English text.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    files, rows = Files(folder, Path(text).read_text()), []
    for preset in PRESETS:
        theirs = files.divergence(files.theirs(preset))
        guided = files.divergence(files.ours(preset, recipe=preset, imatrix=files.imatrix))
        alone = files.divergence(files.ours(f"{preset}-estimate", recipe=preset))
        rows.append(
            [preset, f"{theirs:.3f}", *(f"{n:.3f} ({n / theirs:.2f})" for n in (guided, alone))]
        )
    print_table(["Preset", "`llama-quantize`", "streamq, same imatrix", "streamq, no data"], rows)
    rows = []
    for preset in BUDGETS:
        fixed = files.ours(preset, recipe=preset, imatrix=files.imatrix)
        bits = streamq.plan(MODEL, recipe=preset, imatrix=files.imatrix).bits_per_weight
        mix = files.ours(f"{preset}-budget", bpw=f"{bits:.6f}", imatrix=files.imatrix)
        old, new = files.divergence(fixed), files.divergence(mix)
        rows.append([preset, f"{bits:.3f}", f"{old:.3f}", f"{new:.3f}", f"{1 - new / old:.0%}"])
    print()
    print_table(["Preset", "Bits", "KL", "Budget's KL", "Lower by"], rows)


def _run(program: str, *arguments: object) -> str:
    context = ["-c", "512", "-t", str(os.cpu_count())] * (program != "llama-quantize")
    command = [program, *map(str, arguments), *context]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace")
