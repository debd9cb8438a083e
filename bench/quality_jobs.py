"""The outputs that the quality benchmark measures: ours, and each peer's."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import streamq

LLMCOMPRESSOR = "STREAMQ_BENCH_LLMCOMPRESSOR"
# Neither tool can quantize Granite's fused experts in this format, so both leave them alone.
_MODEL_FREE_PTQ = """
import sys
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq
source, output, preset, group_size = sys.argv[1:]
scheme = preset_name_to_scheme(preset, ["Linear"])
scheme.weights.group_size = int(group_size)
ignore = ["lm_head", "re:.*embed_tokens", "re:.*block_sparse_moe.*"]
model_free_ptq(source, output, scheme=scheme, ignore=ignore, device="cpu")
"""


class Inputs(NamedTuple):
    source: Path
    folder: Path  # Empty, and deleted once the output is measured.
    imatrix: Callable[[], Path]


class Job(NamedTuple):
    name: str  # Of its results in the --keep folder.
    make: Callable[[Inputs], Path]
    peer: str | None = None
    needs: str | None = None  # An environment variable.


def ours(calibrated: bool = False, **options: Any) -> Job:
    def make(inputs: Inputs) -> Path:
        imatrix = inputs.imatrix() if calibrated else None
        target = {} if "recipe" in options else {"to": "mlx"}
        streamq.quantize(inputs.source, inputs.folder / "out", imatrix=imatrix, **target, **options)
        return inputs.folder / "out"

    words = (f"{key}={value}" for key, value in sorted(options.items()))
    return Job(",".join(["streamq", *words, *["calibrated"] * calibrated]), make)


def mlx_lm() -> Job:
    def make(inputs: Inputs) -> Path:
        paths = ["--hf-path", inputs.source, "--mlx-path", inputs.folder / "out"]
        _run(sys.executable, "-m", "mlx_lm", "convert", *paths, "-q")
        return inputs.folder / "out"

    return Job("mlx-lm", make, "`mlx_lm.convert`")


def llama_quantize(preset: str) -> Job:
    def make(inputs: Inputs) -> Path:
        plain, output = inputs.folder / "plain.gguf", inputs.folder / "out.gguf"
        streamq.quantize(inputs.source, plain, recipe="BF16")
        _run("llama-quantize", plain, output, preset, os.cpu_count())
        return output

    return Job(f"llama-quantize,{preset}", make, "`llama-quantize`")


def model_free_ptq(preset: str, group_size: int) -> Job:
    def make(inputs: Inputs) -> Path:
        arguments = inputs.source, inputs.folder / "out", preset, group_size
        _run(os.environ[LLMCOMPRESSOR], "-c", _MODEL_FREE_PTQ, *arguments)
        return inputs.folder / "out"

    return Job(f"llmcompressor,{preset},{group_size}", make, "`model_free_ptq`", LLMCOMPRESSOR)


def auto_round(scheme: str) -> Job:
    def make(inputs: Inputs) -> Path:
        options = f"--model_free --scheme {scheme} --format auto_round --device cpu"
        paths = ["--model", inputs.source, "--output_dir", inputs.folder / "out"]
        _run(
            sys.executable, "-m", "auto_round", *paths, *options.split(), "--disable_torch_compile"
        )
        return next(inputs.folder.rglob("config.json")).parent

    return Job(f"auto-round,{scheme}", make, "`auto-round --model_free`")


def _run(*command: object) -> None:
    ending = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", check=False
    )
    if ending.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{ending.stderr[-3000:]}")
