"""compressed-tensors checkpoints, in transformers and in the library's own decoder."""

import json
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("compressed_tensors")

import recipe_families
import server_families
import torch
import transformers
from compressed_oracle import (
    block_of,
    decoded,
    decoded_tensors,
    distance,
    logits,
    tensors_in,
    tiny,
)
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from support.activations import STATIC_PRESETS, quantize_on_text
from support.files import edit_json, edit_tensors
from support.recipes import codecs_of, recipe_file

import streamq
from streamq.families.quirks import quirks

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# How far the scheme's rounding of activations may move the logits of a random model.
PRESETS = {
    "W4A16": 0,
    "W4A16_ASYM": 0,
    "W8A16": 0,
    "W8A8": 0.1,
    "FP8": 0.1,
    "FP8_DYNAMIC": 0.1,
    "FP8_BLOCK": 0.1,
    "MXFP4": 0.4,
    "MXFP4A16": 0,
    "MXFP8": 0.1,
    "MXFP8A16": 0,
    "NVFP4": 0.4,
    "NVFP4A16": 0,
}
NOT_FOR_EXPERTS = ("W4A16_ASYM", "MXFP8", "W8A8", "MXFP8A16", "NVFP4", "NVFP4A16")
FOUR = {"num_experts_per_tok": 4, "moe_intermediate_size": 256}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", num_experts=4, **FOUR)


@pytest.fixture(scope="module")
def moe_256(tmp_path_factory):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    return tiny(tmp_path_factory.mktemp("moe_256"), "qwen3_moe", num_experts=256, **sizes)


def quantize_in(preset, source, output, **options):
    quantize = quantize_on_text if preset in STATIC_PRESETS else streamq.quantize
    return quantize(source, output, recipe=preset, **options)


def assert_runs(output, activations=0):
    """Activations are rounded only where the scheme says so, and the weights are exact anyway."""
    expected = logits(decoded(output))
    found = distance(logits(output), expected)
    if not activations:
        assert found < 1e-6
        return
    assert 0 < found < activations
    config = json.loads((output / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = None
    (output / "config.json").write_text(json.dumps(config))
    if inputs := [name for name in tensors_in(output) if ".input_" in name and "scale" in name]:
        kept = {name: t for name, t in tensors_in(output).items() if name not in inputs}
        save_file({n: t.clone() for n, t in kept.items()}, output / "model.safetensors")
    assert distance(logits(output), expected) < 1e-6


def assert_decodes_as_streamq(output):
    ours = streamq.open(output)
    theirs = decoded_tensors(output)
    assert set(ours) == set(theirs)
    for name in list(theirs)[:: max(1, len(theirs) // 16)]:
        values = torch.from_numpy(np.asarray(ours[name], np.float32))
        # The library rounds to BF16, and for NVFP4 it rounds the scale first.
        torch.testing.assert_close(theirs[name].float(), values, rtol=2**-7, atol=0)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_llama_runs_with_the_librarys_own_scheme(preset, llama, tmp_path):
    output = tmp_path / "out"
    assert quantize_in(preset, llama, output, strict=True).relative_error < 0.13
    (group,) = QuantizationConfig.model_validate(block_of(output)).config_groups.values()
    theirs = preset_name_to_scheme(preset, ["Linear"])
    for key in "weights", "input_activations":
        ours, expected = (
            own and own.model_dump(exclude={"observer", "zp_dtype"})
            for own in (getattr(group, key), getattr(theirs, key))
        )
        assert ours == expected
    as_recipe = recipe_file(tmp_path, {"config_groups": {"g": theirs.model_dump(mode="json")}})
    assert codecs_of(llama, recipe=as_recipe, rule="lm_head=copy") == codecs_of(
        llama, recipe=preset
    )
    assert_runs(output, PRESETS[preset])


@pytest.mark.slow_except("W4A16", "NVFP4A16")
@pytest.mark.parametrize("preset", PRESETS)
def test_256_experts_run_or_decode(preset, moe_256, tmp_path):
    output = tmp_path / "out"
    result = quantize_in(preset, moe_256, output)
    assert len(json.dumps(block_of(output))) < 1000
    assert result.quantized_share > 0.99
    if preset in NOT_FOR_EXPERTS:
        assert any("transformers 5.27" in warning for warning in result.warnings)
        assert_decodes_as_streamq(output)
    else:
        # So short a text cannot reach every expert.
        assert not [warning for warning in result.warnings if "got no token" not in warning]
        assert_runs(output, PRESETS[preset])


@pytest.mark.parametrize(
    "rule", ["experts=W8A16", "experts=FP8_DYNAMIC", "o_proj=MXFP8A16", "lm_head=W8A16"]
)
def test_mixtures_run(rule, moe, tmp_path):
    streamq.quantize(moe, tmp_path / "out", recipe="W4A16", rule=rule, strict=True)
    assert_runs(tmp_path / "out")


@pytest.mark.parametrize(
    "rule",
    [
        *(f"experts={preset}" for preset in ("W4A16_ASYM", "FP8_BLOCK", "MXFP8A16", "NVFP4A16")),
        "experts=W8A8",
        "experts=ct-nvfp4-a4",
        "experts=copy",
        "layers.0.mlp.experts=W8A16",
    ],
)
def test_each_warning_about_experts_is_deserved(rule, moe, tmp_path):
    output = tmp_path / "out"
    quantize = quantize_on_text if rule.endswith("nvfp4-a4") else streamq.quantize
    (warning,) = quantize(moe, output, recipe="W4A16", rule=rule).warnings
    assert warning.startswith("transformers 5.27")
    if "wrong values" in warning:
        assert distance(logits(output), logits(decoded(output))) > 0.5
    else:
        with pytest.raises(RuntimeError, match="conversion of the weights"):
            logits(output)


def test_the_note_about_dequantizing_a_mixture_is_deserved(llama, tmp_path):
    output = tmp_path / "out"
    options = {"recipe": "W4A16", "rule": "o_proj=W8A16", "method": "rtn"}
    (note,) = streamq.quantize(llama, output, **options).notes
    assert "dequantize=True" in note
    option = transformers.CompressedTensorsConfig(dequantize=True)
    assert distance(logits(output, quantization_config=option), logits(output)) > 0.5


def test_global_scales_are_shared_across_shards(llama, tmp_path):
    streamq.quantize(llama, tmp_path / "out", recipe="NVFP4A16", shard_size=1000)
    written, source = tensors_in(tmp_path / "out"), tensors_in(llama)
    for group in ["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]:
        names = [f"model.layers.1.{name}_proj.weight" for name in group]
        (scale,) = {float(written[f"{name}_global_scale"]) for name in names}
        peak = max(float(source[name].abs().max()) for name in names)
        assert scale == pytest.approx(2688 / peak, rel=0.01)


@pytest.mark.parametrize(
    ("model_type", "settings", "share"),
    [
        ("qwen3_moe", {"as_published": False, "num_experts": 4, **FOUR}, 0.9),
        ("mixtral", {"as_published": False, "num_local_experts": 2}, 0.9),
        ("phimoe", {"num_local_experts": 2}, 0.9),
        ("llama4_text", {"num_local_experts": 2, "num_experts_per_tok": 2}, 0.9),
        ("biogpt", {}, 0.7),
    ],
)
def test_other_layouts_stay_near_the_source(model_type, settings, share, tmp_path):
    source = tiny(tmp_path / "source", model_type, intermediate_size_mlp=128, **settings)
    result = streamq.quantize(source, tmp_path / "out", to="compressed-tensors", bits=8)
    assert result.quantized_share >= share
    assert distance(logits(tmp_path / "out"), logits(source)) < 0.04


@pytest.mark.parametrize("case", server_families.CASES)
def test_each_family_and_spelling_runs(case, tmp_path):
    source, output = server_families.saved(tmp_path / "source", case), tmp_path / "out"
    result = streamq.quantize(source, output, recipe="W8A16", group_size=32, method="rtn")
    assert all("only fused and unquantized" in warning for warning in result.warnings)
    assert distance(logits(output), logits(source)) < 0.06
    assert_runs(output)


def test_a_vision_tower_is_found_under_its_new_name(tmp_path):
    source = server_families.with_vision_tower(tmp_path)
    streamq.quantize(source, tmp_path / "out", recipe="W4A16", rule="o_proj=W8A16")
    assert_runs(tmp_path / "out")


def test_a_head_that_only_a_default_ties_is_left_alone(tmp_path):
    source, output = tiny(tmp_path / "source", "gemma2"), tmp_path / "out"
    edit_tensors(source, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
    edit_json(source / "config.json", lambda config: config.pop("tie_word_embeddings"))
    result = streamq.quantize(source, output, recipe="W8A16", rule="lm_head=W8A16")
    assert "the head is tied" in result.warnings[0]
    assert_runs(output)
    tied = quirks().transformers.tied_by_default
    assert all(transformers.CONFIG_MAPPING[name].tie_word_embeddings for name in tied)


def test_the_warning_about_step3p7_is_deserved(tmp_path):
    source, output = recipe_families.tiny("step3p5", tmp_path / "source", "saved"), tmp_path / "out"
    result = streamq.quantize(source.folder, output, recipe="W8A16", group_size=32, method="rtn")
    assert any("fail to load a quantized step3p7" in warning for warning in result.warnings)
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        type(source.model).from_pretrained(output)


def test_the_warning_about_the_cache_of_gemma4_is_deserved(tmp_path):
    source, output = server_families.saved(tmp_path / "source", "gemma4_text"), tmp_path / "out"
    result = quantize_on_text(source, output, recipe="FP8", kv_cache="fp8")
    assert any("cannot load gemma4_text with --kv-cache" in each for each in result.warnings)
    with pytest.raises(Exception, match="per-layer attribute"):
        logits(output)


def test_the_warning_about_ctrl_is_deserved(tmp_path):
    source, output = tiny(tmp_path / "source", "ctrl", dff=256), tmp_path / "out"
    assert "dtype=torch.float32" in streamq.quantize(source, output, recipe="W8A16").warnings[0]
    with pytest.raises(RuntimeError, match="dtype"):
        logits(output)
    assert distance(logits(output, dtype=torch.float32), logits(source)) < 0.04


def test_mx_codes_are_repacked(llama, tmp_path):
    streamq.quantize(llama, tmp_path / "first", recipe="MXFP4A16")
    for target in "compressed-tensors", "auto-round":
        bits = {"bits": 4} if target == "auto-round" else {}
        streamq.quantize(tmp_path / "first", tmp_path / target, to=target, **bits)
        first, second = tensors_in(tmp_path / "first"), tensors_in(tmp_path / target)
        assert first.keys() == second.keys()
        assert all(torch.equal(first[name], second[name]) for name in first)
    assert block_of(tmp_path / "compressed-tensors") == block_of(tmp_path / "first")


@pytest.mark.slow_except("W4A16")
@pytest.mark.parametrize("preset", PRESETS)
def test_smollm_runs(preset, tmp_path):
    """Its rows of 576 take groups of 64 in place of 128, and FP8 by rows in place of blocks."""
    output = tmp_path / "out"
    options = {"tokens": 512} if preset in STATIC_PRESETS else {}
    assert streamq.quantize(SMOL, output, recipe=preset, **options).quantized_share > 0.78
    assert "lm_head" in block_of(output)["ignore"]
    assert (output / "tokenizer.json").exists()
    assert_runs(output, 1 if PRESETS[preset] else 0)


@pytest.mark.slow
def test_granite_loads_with_its_experts_left_alone(tmp_path):
    result = streamq.quantize(GRANITE, tmp_path / "out", recipe="W8A16")
    assert any("experts of granitemoe only fused" in warning for warning in result.warnings)
    source = Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))
    assert distance(logits(tmp_path / "out"), logits(source)) < 0.1


def test_repacked_integers_with_f16_scales_give_the_same_logits(llama, tmp_path):
    half, first, second = (tmp_path / name for name in ("half", "first", "second"))
    transformers.AutoModelForCausalLM.from_pretrained(llama).half().save_pretrained(half)
    streamq.quantize(half, first, recipe="W4A16", method="rtn")
    streamq.quantize(first, second, to="compressed-tensors")
    assert torch.equal(logits(second), logits(first))
