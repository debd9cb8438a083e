"""The published recipes planned at full size, and one real-size layer of DeepSeek-V4-Flash."""

import os
import shutil
import statistics
from pathlib import Path

import recipe_models
from disk import COPY, copy_command, evict
from jobs import STREAMQ
from peak_memory import measure
from tables import mebibytes, print_table

import streamq

ROUNDS = 3
CAP = ["--memory", "512MiB"]


def run(folder: Path) -> None:
    if not (published := os.environ.get("STREAMQ_TEST_RECIPES")):
        print("Skipped: STREAMQ_TEST_RECIPES does not name the folder of published recipes.")
        return
    axquant = Path(published, "axquant-execution.json")
    whole = recipe_models.deepseek_v4_flash(folder / "v4")
    plans = {
        "AXQuant, DeepSeek-V4-Flash": (whole, axquant),
        "MLX, step3p5": (
            recipe_models.step3p5_48_layers(folder / "step"),
            Path(published, "mlx-mixed.json"),
        ),
        "JANG, Nemotron": (
            recipe_models.nemotron_lightning(folder / "nemotron"),
            Path(published, "jang-config.json"),
        ),
    }
    rows = []
    for name, (source, recipe) in plans.items():
        runs = [
            measure([*STREAMQ, "plan", source, "--recipe", recipe, *CAP]) for _ in range(ROUNDS)
        ]
        seconds = statistics.median(usage.seconds for usage in runs)
        rows.append([name, f"{seconds:.1f} s", mebibytes(max(usage.peak_bytes for usage in runs))])
    print_table(["Plan", "Median", "Peak RSS"], rows)
    print()
    _one_layer(folder, whole, axquant)


def _one_layer(folder: Path, whole: Path, axquant: Path) -> None:
    layer = recipe_models.deepseek_v4_flash(
        folder / "layer", layers=1, headers_only=False, vocab_size=1024
    )
    weights, all_weights = streamq.plan(layer).weights, streamq.plan(whole).weights
    output, rows = folder / "out", []
    ours = [*STREAMQ, "quantize", layer, output, *CAP]
    jobs = {
        "Repacked": ours,
        "By the AXQuant recipe": [*ours, "--recipe", axquant],
        COPY: copy_command(layer, output),
    }
    usages = {name: [] for name in jobs}
    for _ in range(ROUNDS):
        for name, command in jobs.items():
            shutil.rmtree(output, ignore_errors=True)
            evict(layer)
            usages[name].append(measure(command))
    for name, runs in usages.items():
        times = [usage.seconds for usage in runs]
        rate = weights / statistics.median(times)
        rows.append(
            [
                name,
                f"{statistics.median(times):.1f} s",
                f"{min(times):.1f} to {max(times):.1f} s",
                f"{rate / 1e6:,.0f}",
                mebibytes(max(usage.peak_bytes for usage in runs)),
                f"{all_weights / rate / 60:.0f} min",
            ]
        )
    print_table(
        ["One layer", "Median", "Range", "M weights/s", "Peak RSS", "43 layers, projected"], rows
    )
    print(f"\n{weights:,} weights of {all_weights:,}")
