"""The budgeted mix beside fixed recipes and mlx-lm's own mixes, each at that one's size."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from tables import print_table

MODELS = {
    "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
TOKENS = 2048
RIVALS = {
    **{f"{bits}-bit": ("mlx", ["--bits", bits, "--group-size", 64]) for bits in (3, 4, 5)},
    "mixed_3_6": ("mlx", ["--recipe", "mixed_3_6"]),
    "mixed_4_6": ("mlx", ["--recipe", "mixed_4_6"]),
    "Q4_K_M": ("gguf", ["--recipe", "Q4_K_M"]),
}


def run(folder: Path) -> None:
    if not (whole := os.environ.get("STREAMQ_BENCH_TEXT")):
        print("Skipped: STREAMQ_BENCH_TEXT does not name a file of English text.")
        return
    text, words = folder / "text.txt", Path(whole).read_text()
    text.write_text(words[len(words) // 2 :])
    heading = ["Model", "Baseline", "Bits", "KL", "Budget's bits", "Budget's KL", "Lower by"]
    rows = (
        [name, *row] for name, model in MODELS.items() for row in _comparisons(model, text, folder)
    )
    print_table(heading, [])
    for row in rows:  # As they come, since each takes minutes.
        print("| " + " | ".join(row) + " |", flush=True)


def _comparisons(model: str, text: Path, folder: Path) -> Iterator[list[str]]:
    from streamq.api.quality import quality_of, reference_pass

    source = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.md"])
    reference, output = reference_pass(source, text=text, tokens=TOKENS), folder / "out"

    def made(*command: object) -> tuple[int, float, float]:
        """The folder's bytes, its bits per weight, and its KL divergence."""
        shutil.rmtree(output, ignore_errors=True)
        subprocess.run([sys.executable, "-m", *map(str, command)], check=True, capture_output=True)
        found = quality_of(reference, output)
        size = sum(file.stat().st_size for file in output.rglob("*") if file.is_file())
        return size, found.bits_per_weight, found.scores.kl_divergence

    for name, (target, options) in RIVALS.items():
        ours = ["streamq", "quantize", source, output, "--to", target, "--method", "search"]
        rival = made(*ours, *options)
        mix = made(*ours, "--size", rival[0])
        assert mix[0] <= rival[0]
        yield _row(name, rival, mix)
        if name.startswith("mixed"):
            convert = ["mlx_lm", "convert", "--hf-path", source, "--mlx-path", output, "-q"]
            yield _row(f"mlx-lm's {name}", made(*convert, "--quant-predicate", name), mix)


def _row(name: str, rival: tuple[int, float, float], mix: tuple[int, float, float]) -> list[str]:
    figures = [text for _, bits, kl in (rival, mix) for text in (f"{bits:.3f}", f"{kl:.4f}")]
    return [name, *figures, f"{1 - mix[2] / rival[2]:.0%}"]
