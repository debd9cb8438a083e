"""One tiny model that every target takes, and the arguments of a quick job for each."""

import pytest

import streamq
from support.gguf_sources import gguf_ready

_OPTIONS = {
    "mlx": {"method": "rtn"},
    "jang": {"method": "rtn"},
    "gguf": {"bits": 8},
    "compressed-tensors": {"method": "rtn"},
    "auto-round": {"method": "rtn"},
    "bf16": {"bits": 16},  # What `dequantize` asks for.
}
TARGETS = tuple(_OPTIONS)
QUANTIZING_TARGETS = tuple(target for target in TARGETS if target != "bf16")
# They take a source's tensors as they come. The others match them to a family, and drop some.
KEEPING_NAMES = ("compressed-tensors", "auto-round", "bf16")

every_target = pytest.mark.parametrize("target", TARGETS)
every_quantizing_target = pytest.mark.parametrize("target", QUANTIZING_TARGETS)


def tiny_model(folder, family="qwen3_moe", **sizes):
    """Two layers of three experts, with rows of 256 and a tokenizer that llama.cpp knows."""
    return gguf_ready(folder, family, **sizes)


def options_for(target, **changes):
    """Keywords for `quantize` and `plan`. A recipe or a budget takes the place of `bits`."""
    options = {"to": target, **_OPTIONS[target]}
    if changes.keys() & {"recipe", "size", "bpw"}:
        options.pop("bits", None)
    return options | changes


def plan_for(target, source, output=None, **changes):
    return streamq.plan(source, output, **options_for(target, **changes))


def convert(target, source, output, **changes):
    """`output` is a folder for every target: GGUF's holds model.gguf. A .zarr is a store."""
    return streamq.quantize(source, output, **options_for(target, **changes))


def under_one_name(source):
    """A link to it. A GGUF header has the folder's name, which files to compare must share."""
    link = source.with_name(f"{source.name}-link") / "model"
    if not link.parent.exists():
        link.parent.mkdir()
        link.symlink_to(source)
    return link
