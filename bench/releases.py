"""Granite to eight outputs from a URL, beside the tools that make the same eight from a folder.

Nothing is scored, since those tools score nothing. The imatrix that llama-quantize needs for
IQ2_M is made outside its time. In W4A16, both leave Granite's fused experts as they are.
STREAMQ_BENCH_LLMCOMPRESSOR names a Python with llmcompressor.
"""

import os
import shutil
import statistics
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

from compressed_jobs import MODEL_FREE_PTQ
from disk import settle
from huggingface_hub import snapshot_download
from jobs import MODEL, STREAMQ
from loopback import Server, serving
from peak_memory import Usage, measure
from tables import mebibytes, print_table

import streamq

PRESETS, WIDTHS = ("Q8_0", "Q6_K", "Q4_K_M", "IQ4_XS", "IQ2_M"), (4, 8)
MAKE = ",".join([*PRESETS, *(f"mlx-{bits}" for bits in WIDTHS), "W4A16"])
ROUNDS = 3


def _timed(command: list[object], folder: Path) -> Usage:
    """With no output, and with no estimate in the cache."""
    for name in ("out", "cache"):
        shutil.rmtree(folder / name, ignore_errors=True)
    settle()
    return measure(command, {"XDG_CACHE_HOME": str(folder / "cache")})


def _together(usages: list[Usage]) -> Usage:
    return Usage(sum(each.seconds for each in usages), max(each.peak_bytes for each in usages))


def ours(source: Path, folder: Path) -> tuple[dict[str, Usage], Counter[str]]:
    """With the bytes that each stage fetched."""
    options = ["--make", MAKE, "--no-eval", "--memory", "1GiB"]
    fetched, stage, server = Counter[str](), "headers", Server(source)

    def note(name: str, *_: int) -> None:
        nonlocal stage
        if name != stage:
            fetched[stage], stage = fetched[stage] + server.sent - fetched.total(), name

    with serving(server, MODEL) as url:
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache")):
            streamq.release(url, folder / "out", make=MAKE, no_eval=True, progress=note)
        note("")
        usages = {
            f"`streamq release`, from a {kind}": statistics.median_low(
                _timed([*STREAMQ, "release", place, folder / "out", *options], folder)
                for _ in range(ROUNDS)
            )
            for kind, place in (("URL", url), ("folder", source))
        }
    own = [["--to", "gguf", "--recipe", name] for name in PRESETS]
    own += [*(["--bits", bits] for bits in WIDTHS), ["--recipe", "W4A16"]]
    apart = [_timed([*STREAMQ, "quantize", source, folder / "out", *each], folder) for each in own]
    return usages | {"`streamq quantize`, eight times": _together(apart)}, fetched


def peers(source: Path, folder: Path) -> dict[str, Usage]:
    plain, imatrix, output = folder / "bf16.gguf", folder / "imatrix.gguf", folder / "out"
    converter = Path(os.environ["STREAMQ_TEST_LLAMA_CPP"], "src", "convert_hf_to_gguf.py")
    measure([*STREAMQ, "calibrate", source, imatrix, "--tokens", 2048])
    convert = [sys.executable, converter, source, "--outtype", "bf16", "--outfile", plain]
    commands: dict[str, list[object]] = {"`convert_hf_to_gguf.py`": convert}
    for name in PRESETS:
        guided = ["--imatrix", imatrix] * name.startswith("IQ2")
        files = [plain, folder / "their.gguf", name, os.cpu_count()]
        commands[f"`llama-quantize`, {name}"] = ["llama-quantize", *guided, *files]
    for bits in WIDTHS:
        mlx = [sys.executable, "-m", "mlx_lm", "convert", "-q", "--q-bits", bits, "--hf-path"]
        commands[f"`mlx_lm.convert`, {bits} bits"] = [*mlx, source, "--mlx-path", output]
    llmcompressor = os.environ["STREAMQ_BENCH_LLMCOMPRESSOR"]
    commands["`model_free_ptq`, W4A16"] = [llmcompressor, "-c", MODEL_FREE_PTQ, source, output]
    usages = {}
    for name, command in commands.items():
        usages[name] = _timed(command, folder)
        print(f"{name}: {usages[name].seconds:.1f} s", file=sys.stderr)  # Some take minutes.
    return {"The other tools together": _together([*usages.values()]), **usages}


def run(folder: Path) -> None:
    if "STREAMQ_BENCH_LLMCOMPRESSOR" not in os.environ:
        print("Skipped: set STREAMQ_BENCH_LLMCOMPRESSOR, as bench/releases.py says.")
        return
    patterns = ["*.json", "*.safetensors", "*.txt", "*.md"]
    source = Path(snapshot_download(MODEL, allow_patterns=patterns))
    usages, fetched = ours(source, folder)
    usages |= peers(source, folder)
    first = next(iter(usages.values())).seconds
    print_table(
        ["Job", "Seconds", "Relative time", "Peak RSS"],
        [
            [name, f"{own.seconds:.1f}", f"{own.seconds / first:.1f}", mebibytes(own.peak_bytes)]
            for name, own in usages.items()
        ],
    )
    size = sum(file.stat().st_size for file in source.glob("*.safetensors"))
    shares = (f"{stage} {count / size:.3f}" for stage, count in fetched.items())
    print(f"\nBytes fetched, over the source's: {', '.join(shares)}")
