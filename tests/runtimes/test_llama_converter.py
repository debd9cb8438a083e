"""Each family's GGUF against that of llama.cpp's converter and `llama-quantize`."""

import re
import subprocess
import sys
from pathlib import Path

import large_families
import numpy as np
import pytest
from catalogue.stand_ins import published, write_stand_in
from support import current_llama_cpp
from support.files import edit_json
from tiny_gguf_models import write_tokenizers

import streamq

gguf = pytest.importorskip("gguf")

# Keys that only one of the two writes, where llama.cpp takes the same value without them.
IMPLIED = {
    "attention.key_length",
    "attention.sliding_window_pattern",
    "attention.value_length",
    "rope.dimension_count",
    "rope.scaling.yarn_truncate",  # It reads this one nowhere.
    "vocab_size",
}
JOINED = "attn_qkv attn_gate attn_qkv_gate ssm_alpha ssm_beta ssm_beta_alpha"
JOINED_MIXES = " ".join(
    f"hc_{part}_{own}" for part in ("attn", "ffn") for own in ("down", "inject", "down_inject")
)
# For one model of each family, the other differences. docs/reference/gguf.md explains them.
DIFFERENCES = {
    "DeepSeek-V3": "",
    "DeepSeek-V3.2": "",
    "DeepSeek-V4-Flash": "attn_output_a feed_forward_length attention.compress_ratios",
    "Devstral-Small-2": "rope.scaling.attn_factor rope.scaling.yarn_log_multiplier",
    "Devstral-Small-2507": "",
    "GLM-4.5-Air": "",
    "GLM-5.2-FP8": "",
    "Kimi-K3": "expert_group_count rope.freq_base",
    "Llama-3.1-70B": "",
    "Llama-4-Scout": "",
    "MiniMax-M2.5": "",
    "MiniMax-M3": "",
    "Mixtral-8x7B": "",
    "Nemotron-3-Super": "rope.freq_base rope.scaling.finetuned",
    "Qwen3-0.6B": "",
    "Qwen3-30B-A3B": "",
    "Qwen3-Next-80B": "",
    "Qwen3-VL-30B-A3B": "",
    "Qwen3-VL-8B": "",
    "Qwen3.5-27B": JOINED,
    "Qwen3.5-35B-A3B": "feed_forward_length",
    "Step-3.5-Flash": "leading_dense_block_count moe_every_n_layers",
    "gemma-3-27b": "attn_q_norm token_embd",
    "gemma-4-26B-A4B": "token_embd",
    "gpt-oss-20b": "",
    # For these we have no published config, so transformers makes them.
    "glm5_next": "",
    "qwen4_exp": f"{JOINED} {JOINED_MIXES} feed_forward_length full_attention_interval",
}

pytestmark = pytest.mark.skipif(not published(), reason="STREAMQ_TEST_PUBLISHED names no folder")
each_model = pytest.mark.parametrize("name", DIFFERENCES)


def convert(*folders_and_outputs):
    script = Path(__file__).with_name("llama_converter.py")
    command = [sys.executable, script, current_llama_cpp.FOLDER / "src", *folders_and_outputs]
    subprocess.run(command, check=True, capture_output=True)


def with_sections(config):
    if config["model_type"].startswith("qwen3_vl"):  # The converter has no default for them.
        rope = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
        config["text_config"]["rope_scaling"] = rope


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    tokenizers = write_tokenizers(tmp_path_factory.mktemp("tokenizers"))
    for name in DIFFERENCES.keys() & large_families.CASES:
        model = large_families.made(name, hidden_size=256)
        large_families.as_published(large_families.saved(root / name, tokenizers, name, model)[1])
    for name in DIFFERENCES.keys() - large_families.CASES.keys():
        # The converter takes DeepSeek-V4 only as it is published, and leaves it quantized.
        source = write_stand_in(root / name, name, plain=name != "DeepSeek-V4-Flash")
        edit_json(source / "config.json", with_sections)
    convert(*(root / f"{name}{ending}" for name in DIFFERENCES for ending in ("", ".gguf")))
    return root


def as_one(value):
    """A list with the same value for every layer means that value."""
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def read(file):
    assert file.exists(), file.with_suffix(".error").read_text()
    reader = gguf.GGUFReader(file)
    prefix = f"{reader.fields['general.architecture'].contents()}."
    keys = {
        n: as_one(field.contents()) for n, field in reader.fields.items() if n.startswith(prefix)
    }
    return {t.name: t for t in reader.tensors}, prefix, keys


def description(file):
    fields = gguf.GGUFReader(file).fields.items()
    found = {key: own.contents() for key, own in fields if key.startswith("general.")}
    del found["general.file_type"]
    return found


def kind_of(tensor):
    return re.sub(r"^blk\.\d+\.|\.weight$", "", tensor)


def values_of(tensor):
    is_plain = tensor.data.dtype != np.uint8
    return np.squeeze(tensor.data if is_plain else gguf.dequantize(tensor.data, tensor.tensor_type))


def is_same(ours, theirs):
    found, expected = values_of(ours), values_of(theirs)
    tolerance = 0.01 if theirs.tensor_type.name in ("Q8_0", "F16") else 1e-6
    if found.shape != expected.shape:
        return False
    return np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


@current_llama_cpp.needs_current_llama_cpp
@each_model
def test_tensors_and_keys(name, root, tmp_path):
    streamq.quantize(root / name, tmp_path / "m.gguf", recipe="F32")
    ours, prefix, our_keys = read(tmp_path / "m.gguf")
    theirs, their_prefix, their_keys = read(root / f"{name}.gguf")
    assert prefix == their_prefix
    same = {own for own in ours.keys() & theirs.keys() if is_same(ours[own], theirs[own])}
    found = set(map(kind_of, {*ours, *theirs} - same))
    for key in {*our_keys, *their_keys}:
        is_implied = key.removeprefix(prefix) in IMPLIED and (key in our_keys) != (
            key in their_keys
        )
        if our_keys.get(key) != their_keys.get(key) and not is_implied:
            found.add(key.removeprefix(prefix))
    assert found == set(DIFFERENCES[name].split())
    said, expected = description(tmp_path / "m.gguf"), description(root / f"{name}.gguf")
    if name == "gemma-3-27b":  # Most of the stand-in's weights are rows that only we keep.
        del said["general.size_label"], expected["general.size_label"]
    assert said == expected


@current_llama_cpp.needs_current_llama_cpp
@each_model
@pytest.mark.parametrize("preset", ["Q3_K_M", "Q4_K_M", "Q8_0"])
def test_the_types_of_a_preset(preset, name, root, tmp_path):
    command = [
        "llama-quantize",
        "--allow-requantize",
        root / f"{name}.gguf",
        tmp_path / "theirs.gguf",
        preset,
        "1",
    ]
    subprocess.run(command, check=True, capture_output=True)
    streamq.quantize(root / name, tmp_path / "ours.gguf", recipe=preset, method="rtn")
    ours, theirs = (read(tmp_path / f"{own}.gguf")[0] for own in ("ours", "theirs"))
    shared = ours.keys() & theirs.keys()
    if name == "DeepSeek-V4-Flash":  # We keep its small tables in F32, and its experts' codes.
        shared = {own for own in shared if not re.search("hc_|_ape|_exps|gate_inp", own)}
    shared -= {"blk.0.ple_conv1d.weight"}  # We keep every convolution in F32.
    assert len(shared) > 10
    assert {n: ours[n].tensor_type for n in shared} == {n: theirs[n].tensor_type for n in shared}
