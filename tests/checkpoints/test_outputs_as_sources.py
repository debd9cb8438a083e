"""An output that is given back as a source is decoded or refused, and never taken for weights."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.files import edit_tensors, load_tensors
from support.numbers import ENCODERS
from support.quantized_sources import E4M3, save
from support.targets import TARGETS, plan_for, tiny_model

import streamq

# One of each layout: group sizes and activations change no name and no dtype.
LAYOUTS = [
    name
    for name, codec in ENCODERS.items()
    if codec.quantizes
    and not any(mark in name for mark in ("-g32", "-g128", "-a4", "-a8", "f16", "f32"))
    and (name == "affine-4-g64" or not name.startswith("affine"))
] + ["ct-int8-channel-a8"]  # It has no form without activations.
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("source") / "model", "llama", layers=1)


@pytest.mark.parametrize("codec", LAYOUTS)
def test_the_codes_of_a_tensor_file_are_refused(codec, source, tmp_path):
    output = tmp_path / "out"
    streamq.quantize(source, output, to="safetensors", bits=16, rule=f"up_proj={codec}")
    shutil.copy(source / "config.json", output)
    for given in (output, output / "model.safetensors"):
        for target in (*TARGETS, "safetensors"):
            with pytest.raises(streamq.InputError, match=f"{UP}.* holds codes.* made from"):
                streamq.plan(given, to=target)


def test_a_tensor_file_with_nothing_quantized_is_a_source(source, tmp_path):
    plain = shutil.copytree(source, tmp_path / "plain")
    others = {"mask": np.ones((4, 1024), np.uint8), "table": np.ones((4, 18), np.int32)}
    save_file(load_tensors(source) | others, tmp_path / "any.safetensors")
    streamq.quantize(tmp_path / "any.safetensors", plain / "out", to="safetensors", bits=16)
    streamq.dequantize(plain / "out", tmp_path / "back")
    arrays = streamq.open(tmp_path / "back")
    for name, values in others.items():
        np.testing.assert_array_equal(arrays[name].compute(), values, strict=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "parts",
    [
        {"weight": np.uint8},
        {"weight": np.int8},
        {"qweight": np.int32, "scales": np.float16},
        {"weight.packed": np.int32, "weight.scale": np.float16},
        {"weight": E4M3, "weight.scale": np.float32},
        {"weight": E4M3, "scale": np.float32},
    ],
    ids=["ggml", "int8", "GPTQ", "packed", "FP8", "DeepSeek-V4"],
)
def test_codes_that_lost_their_metadata_or_config_are_refused(parts, target, source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    edit_tensors(folder, lambda tensors: tensors.pop(f"{UP}.weight"))
    codes = {f"{UP}.{part}": np.ones((256, 144), dtype) for part, dtype in parts.items()}
    save(load_tensors(folder) | codes, folder / "model.safetensors")
    with pytest.raises(streamq.InputError, match="no quantization block"):
        plan_for(target, folder)
