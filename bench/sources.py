"""Whole jobs to affine 4-bit from quantized sources, beside the same model in BF16. Warm cache."""

import math
import os
import shutil
import statistics
from pathlib import Path

import numpy as np
from generate_checkpoint import generate
from jobs import STREAMQ
from peak_memory import Usage, measure
from support import quantized_sources as packers
from support.files import edit_json
from tables import mebibytes, print_table

from streamq.containers.dtypes import NUMPY_NAMES
from streamq.containers.locations import folder_at
from streamq.containers.safetensors_file import StoredTensor, lay_out, read_header

# 3.2 billion weights, so that start-up does not hide the cost of decoding.
SIZES = {"layers": 1, "experts": 128, "hidden": 4096, "width": 2048, "vocabulary": 1024}
ROUNDS = 5
PACKERS = {
    "FP8, F32 block scales": packers.deepseek_v3,
    "FP4 experts": packers.deepseek_v4,
    "INT4": packers.kimi_int4,
}
DTYPES = {name: dtype for dtype, name in NUMPY_NAMES.items()}


def tensors_of(file: Path) -> list[StoredTensor]:
    return read_header(folder_at(file.parent), file.name, file.stat().st_size).tensors


def quantized_twin(model: Path, output: Path, packer) -> Path:
    """The model's shapes with random codes. Tensors of one kind share them: drawing is slow."""
    shutil.copytree(model, output, ignore=shutil.ignore_patterns("*.safetensors*"))
    block = packers.BLOCKS[packer]
    edit_json(output / "config.json", lambda config: config.update(quantization_config=block))
    random, drawn = np.random.default_rng(0), {}
    for file in model.glob("*.safetensors"):
        arrays = {}
        for tensor in tensors_of(file):
            if not tensor.name.endswith("_proj.weight"):
                data = np.fromfile(file, np.uint8, tensor.size, offset=tensor.offset)
                arrays[tensor.name] = data.view("bfloat16").reshape(tensor.shape)
                continue
            kind = "experts" if "experts" in tensor.name else "dense"
            if (kind, tensor.shape) not in drawn:
                drawn[kind, tensor.shape] = packer(random, f"{kind}.weight", tensor.shape)[0]
            for name, array in drawn[kind, tensor.shape].items():
                arrays[name.replace(kind, tensor.name.removesuffix(".weight"))] = array
        listed = [(name, DTYPES[array.dtype.name], array.shape) for name, array in arrays.items()]
        header, placed = lay_out(file.name, listed, {"format": "pt"})
        with (output / file.name).open("wb") as stream:
            stream.write(header)
            stream.writelines(arrays[tensor.name].view(np.uint8) for tensor in placed)
    return output


def run(folder: Path) -> None:
    plain = generate(folder / "plain", **SIZES)
    models = {"BF16": plain}
    for name, packer in PACKERS.items():
        models[name] = quantized_twin(plain, folder / packer.__name__, packer)
    weights = sum(math.prod(t.shape) for f in plain.glob("*.safetensors") for t in tensors_of(f))

    output, options = folder / "out", ["--bits", "4", "--method", "rtn", "--memory", "512MiB"]
    usages: dict[str, list[Usage]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            # Twice: the sources together may not fit the page cache, and each needs its kernels.
            for _ in range(2):
                shutil.rmtree(output, ignore_errors=True)
                os.sync()
                usage = measure([*STREAMQ, "quantize", model, output, *options])
            usages[name].append(usage)

    seconds = {name: [usage.seconds for usage in runs] for name, runs in usages.items()}
    print_table(
        ["Source", "Median", "Range", "M weights/s", "Share of BF16's", "Peak RSS"],
        [
            [
                name,
                f"{statistics.median(times):.1f} s",
                f"{min(times):.1f} to {max(times):.1f} s",
                f"{weights / statistics.median(times) / 1e6:,.0f}",
                f"{statistics.median(seconds['BF16']) / statistics.median(times):.0%}",
                mebibytes(max(usage.peak_bytes for usage in usages[name])),
            ]
            for name, times in seconds.items()
        ],
    )
    print(f"\n{weights:,} weights")
