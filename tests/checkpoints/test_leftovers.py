"""Checkpoints as training scripts, decoders and their makers leave them."""

import json
import shutil

import numpy as np
import pytest
from support import quantized_sources as sources
from support.files import INDEX, contents, edit_json, edit_tensors, load_tensors, manifest_of
from support.targets import (
    KEEPING_NAMES,
    TARGETS,
    convert,
    every_target,
    plan_for,
    tiny_model,
    under_one_name,
)

import streamq
from streamq.targets import bf16

pytestmark = pytest.mark.quick

Q = "model.layers.0.self_attn.q_proj"
ONE, MATRIX = np.ones((), np.float32), np.ones((8, 256), np.float32)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("clean") / "model", layers=1, shard_size=600_000)
    edit_json(folder / "config.json", lambda c: c.update(architectures=["Qwen3MoeForCausalLM"]))
    return folder


@pytest.fixture(scope="module")
def clean_plans(clean):
    return {target: plan_for(target, clean) for target in TARGETS}


@pytest.fixture
def source(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / clean.name)  # A GGUF header has the name.


def rename(source, new_name):
    edit_tensors(source, lambda t: t.update({new_name(name): t.pop(name) for name in list(t)}))


def add(source, tensors):
    edit_tensors(source, lambda own: own.update(tensors))


def declare(source, block, key="quantization_config"):
    edit_json(source / "config.json", lambda config: config.update({key: block}))


def assert_same_jobs(source, clean_plans, targets=TARGETS):
    for target in targets:
        plan, expected = plan_for(target, source), clean_plans[target]
        assert (plan.fingerprint, plan.warnings) == (expected.fingerprint, expected.warnings)


def assert_refused(source, cause):
    for target in TARGETS:
        with pytest.raises(streamq.InputError, match=cause):
            plan_for(target, source)


WRAPPERS = {
    "compile": "_orig_mod.{}".format,
    "DDP and compile": "module._orig_mod.{}".format,
    "PEFT": "base_model.model.{}".format,
    "PEFT's layers": lambda name: name.replace("q_proj.", "q_proj.base_layer."),
    "a trainer's attribute": "_forward_module.model.{}".format,
    "each layer": lambda name: name.replace(
        "layers.0.", "layers.0._fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod."
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_leave_no_trace(wrapper, source, clean_plans):
    rename(source, WRAPPERS[wrapper])
    assert_same_jobs(source, clean_plans)
    assert streamq.plan(source, to="safetensors").fingerprint  # It keeps any names.


@every_target
def test_a_wrapped_source_gives_the_same_weights(target, source, clean, tmp_path):
    rename(source, WRAPPERS["compile"])
    outputs = [tmp_path / "out", tmp_path / "expected"]
    for folder, output in zip((source, clean), outputs, strict=True):
        convert(target, under_one_name(folder), output)
    assert contents(outputs[0]) == contents(outputs[1])
    assert streamq.verify(outputs[0], source=source).ok


def test_codes_and_their_scales_are_unwrapped_together(source, tmp_path):
    rename(source, WRAPPERS["compile"])
    exact = sources.requantized(source, sources.deepseek_v32)
    convert("bf16", source, tmp_path / "out")
    values = load_tensors(tmp_path / "out")[f"{Q}.weight"].astype(np.float32)
    np.testing.assert_array_equal(values, exact[f"_orig_mod.{Q}.weight"])
    assert "_orig_mod" not in json.dumps(manifest_of(tmp_path / "out"))


def test_a_bare_decoder_gets_its_prefix_where_names_are_kept(source, clean_plans):
    rename(source, lambda name: name.removeprefix("model."))
    assert_same_jobs(source, clean_plans, KEEPING_NAMES)
    edit_tensors(source, lambda tensors: tensors.pop("lm_head.weight"))
    assert "has no lm_head" in " ".join(plan_for("compressed-tensors", source).warnings)
    declare(source, ["Qwen3MoeModel"], "architectures")
    assert "norm.weight" in {group.name for group in plan_for("bf16", source).groups}


def test_an_output_that_kept_the_leftovers_still_verifies(source, tmp_path):
    rename(source, WRAPPERS["compile"])
    add(source, {f"{Q}.activation_scale": ONE, f"{Q}.lora_A.weight": MATRIX})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bf16, "without_leftovers", lambda checkpoint, **_: checkpoint)
        convert("bf16", source, tmp_path / "out")
    assert streamq.verify(tmp_path / "out", source=source).ok


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([f"{Q}.base_layer.weight", f"{Q}.lora_A.default.weight"], "LoRA.*merge_and_unload"),
        ([f"{Q}.base_layer.weight", f"{Q}.novel_adapter.default"], "adapter.*novel_adapter"),
        ([f"{Q}.lora_magnitude_vector"], "LoRA.*merge_and_unload"),
        ([f"{Q}.lora_a"], "LoRA.*mlx_lm.fuse"),
        (["lm_head.modules_to_save.default.weight"], "LoRA.*merge_and_unload"),
        ([f"{Q}.parametrizations.weight.original1"], "remove_parametrizations"),
        ([f"{Q}.weight_g", f"{Q}.weight_v"], "remove_weight_norm"),
        (["_fsdp_wrapped_module._flat_param"], "full state dict"),
        ([f"_orig_mod.{Q}.weight"], "one tensor under two names"),
        ([f"{Q}.weight_scale_inv"], "nothing shows whether that has been applied"),
    ],
)
def test_what_is_not_merged_is_refused(names, cause, source):
    add(source, dict.fromkeys(names, MATRIX))
    assert_refused(source, cause)


def test_weight_norm_stays_in_an_audio_tower(source):
    add(source, {"audio_tower.layers.0.conv.weight_v": MATRIX})
    assert any("weight_v" in group.name for group in plan_for("bf16", source).groups)


@pytest.mark.parametrize(
    "block",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"load_in_4bit": False, "load_in_8bit": True},
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}},
        {"bits": 4, "group_size": 64},
    ],
    ids=lambda block: block.get("quant_method", next(iter(block))),
)
def test_the_headers_outrank_a_stale_block(block, source, clean_plans):
    declare(source, block)
    assert_same_jobs(source, clean_plans)
    assert "weights are not quantized" in " ".join(plan_for("mlx", source).notes)


@pytest.mark.parametrize(
    ("method", "tensors"),
    [
        ("bitsandbytes", {f"{Q}.weight": np.ones((64, 1), np.uint8)}),
        ("bitsandbytes", {f"{Q}.weight.absmax": ONE}),  # Its codes lie in a tensor of floats.
        ("gptq", {f"{Q}.qweight": np.ones((8, 8), np.int32)}),
        ("bitnet", {}),  # Its runtime makes the floats ternary.
    ],
)
def test_a_block_that_holds_is_not_taken_for_stale(method, tensors, source):
    add(source, tensors)
    declare(source, {"quant_method": method})
    assert_refused(source, f"quant_method is {method}")


def test_scales_beside_plain_weights_are_dropped(source, clean_plans):
    names = ["q_proj.activation_scale", "q_proj.input_scale", "k_scale", "q_proj.weight_scale"]
    add(source, {f"model.layers.0.self_attn.{name}": ONE for name in names})
    declare(source, {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}})
    assert_same_jobs(source, clean_plans)
    assert len(plan_for("compressed-tensors", source).dropped) == len(names)


def test_the_index_decides_how_many_shards_there_are(source, clean_plans):
    shards = sorted(source.glob("*.safetensors"))
    count = f"-of-{len(shards):05}"
    shards = [shard.rename(str(shard).replace(count, "-of-00130")) for shard in shards]
    (source / INDEX).write_text((source / INDEX).read_text().replace(count, "-of-00130"))
    assert_same_jobs(source, clean_plans)
    shards[-1].unlink()
    assert_refused(source, rf"used:\n[^\n]*{shards[-1].name}: it is missing\nMend")


@pytest.mark.parametrize("row", [0, -1])
def test_a_head_that_is_not_tied_is_noticed_by_the_plan(row, source):
    declare(source, True, "tie_word_embeddings")

    def nearly_tied(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
        tensors["lm_head.weight"][row, 3] += 1

    edit_tensors(source, nearly_tied)
    with pytest.raises(streamq.InputError, match="Set tie_word_embeddings to false"):
        streamq.plan(source)


@pytest.mark.parametrize("replace", [False, True])
def test_infinity_is_copied_where_it_is_a_bound(replace, source, tmp_path):
    name, output = "model.layers.0.self_attn.masked_bias", tmp_path / "out"
    add(source, {name: np.full((), -np.inf, np.float16)})
    convert("bf16", source, output, replace_non_finite=replace)
    assert load_tensors(output)[name] == -np.inf
    assert streamq.verify(output, source=source).ok
