"""--runtime, what vLLM needs of a config, and the plan's warnings about vLLM."""

import json
import re

import pytest
from generate_checkpoint import generate
from support.files import contents, edit_json, edit_tensors, flip_bit, manifest_of
from support.interrupting import interrupt
from support.plans import plan_of

import streamq
from streamq.planning import updates

pytestmark = pytest.mark.quick

PLAIN = ("eh_proj", "shared_head.head", "self_attn.indexer.wk", "self_attn.indexer.weights_proj")
LAYER = "model.layers.0"


def with_matrices(source, names, rows=None):
    def add(tensors):
        like = tensors[f"{LAYER}.self_attn.q_proj.weight"]
        tensors.update({f"{LAYER}.{name}.weight": like[:rows] for name in names})

    edit_tensors(source, add)
    return source


def as_type(source, model_type):
    edit_json(source / "config.json", lambda config: config.update(model_type=model_type))
    return source


def with_fused_experts(folder, model_type):
    source = as_type(generate(folder, "llama"), model_type)

    def add(tensors):
        like = tensors[f"{LAYER}.self_attn.q_proj.weight"][None].repeat(4, 0)
        tensors[f"{LAYER}.mlp.experts.gate_up_proj"] = like.repeat(2, 1)
        tensors[f"{LAYER}.mlp.experts.down_proj"] = like

    edit_tensors(source, add)
    return source


def codecs_of(source, **options):
    return {tensor.name: tensor.codec for tensor in plan_of(source, **options).layout.tensors}


def config_of(source, **options):
    return json.loads(plan_of(source, **options).files.generated["config.json"])


def is_ignored(config, module):
    ignore = config["quantization_config"]["ignore"]
    return any(re.match(each[3:], module) for each in ignore if each.startswith("re:"))


def about_vllm(messages):
    return [message for message in messages if "vLLM" in message]


@pytest.mark.parametrize("runtime", [None, "vllm", "transformers"])
def test_what_vllm_builds_unquantized_stays_so(runtime, model):
    options = {"recipe": "W4A16", "runtime": runtime}
    codecs, config = codecs_of(with_matrices(model, PLAIN), **options), config_of(model, **options)
    for module in (f"{LAYER}.{name}" for name in PLAIN):
        is_plain = codecs[f"{module}.weight"] == "copy"
        assert is_plain == is_ignored(config, module) == (runtime != "transformers")


def test_a_rule_for_such_a_layer_is_overruled_with_a_warning(model):
    plan = streamq.plan(with_matrices(model, PLAIN), recipe="W4A16", rule="eh_proj=W8A16")
    assert any("builds it unquantized" in warning for warning in plan.warnings)


def test_fused_experts_are_quantized_only_for_vllm(tmp_path):
    source = with_fused_experts(tmp_path / "source", "qwen3_vl_moe_text")
    expert = f"{LAYER}.mlp.experts.0.gate_proj"
    assert is_ignored(config_of(source, recipe="W4A16"), expert)
    assert any("--runtime vllm" in each for each in streamq.plan(source, recipe="W4A16").warnings)

    assert codecs_of(source, runtime="vllm")[f"{expert}.weight"] == "ct-int4-g128"
    assert not is_ignored(config_of(source, runtime="vllm"), expert)
    plan = streamq.plan(source, runtime="vllm")
    assert not any("transformers 5" in warning for warning in plan.warnings)
    assert any("Outside vLLM" in note for note in plan.notes)


@pytest.mark.parametrize("runtime", [None, "vllm", "transformers"])
def test_gpt_oss_as_auto_round_cannot_suit_both(runtime, tmp_path):
    source = with_fused_experts(tmp_path / "source", "gpt_oss")
    options = {"to": "auto-round", "runtime": runtime}
    is_fused = f"{LAYER}.mlp.experts.down_proj" in codecs_of(source, **options)
    warnings = streamq.plan(source, **options).warnings
    assert is_fused == (runtime == "vllm")
    assert any("give --runtime vllm" in each for each in warnings) == (runtime is None)


@pytest.mark.parametrize("model_type", ["mixtral", "phimoe", "minimax_m2"])
def test_experts_that_auto_round_renames_may_not_suit_vllm(model_type, tmp_path):
    source = as_type(generate(tmp_path / "source", "mixtral"), model_type)

    def is_warned(**options):
        return any("--runtime vllm" in each for each in streamq.plan(source, **options).warnings)

    assert is_warned(to="auto-round") == (model_type != "mixtral")
    assert not is_warned(to="auto-round", runtime="vllm")
    assert not is_warned(recipe="W4A16")


def test_a_head_that_vllm_cannot_quantize(model):
    options = {"recipe": "W4A16", "rule": "lm_head=W4A16"}
    assert not about_vllm(streamq.plan(model, **options).warnings)
    [warning] = about_vllm(streamq.plan(as_type(model, "qwen3_next"), **options).warnings)
    assert "quantized head" in warning


@pytest.mark.parametrize(("recipe", "marked"), [("W4A16", "fp8"), ("MXFP4A16", None)])
def test_experts_are_not_taken_for_4_bit_floats(recipe, marked, model):
    assert config_of(as_type(model, "deepseek_v4"), recipe=recipe).get("expert_dtype") == marked


@pytest.mark.parametrize(
    ("recipe", "rows", "multiple"),
    [("FP8_BLOCK", 32, 128), ("W4A16_ASYM", 12, 8), ("W4A16_ASYM", 32, None), ("W4A16", 12, None)],
)
def test_shapes_that_the_gpu_kernels_refuse(recipe, rows, multiple, tmp_path):
    source = generate(tmp_path / "source", "llama", hidden=256, width=256)
    with_matrices(source, ["mixer.in_proj_b"], rows)
    found = about_vllm(streamq.plan(source, recipe=recipe).warnings)
    expected = f"it has {rows} rows, and the GPU kernels need a multiple of {multiple}."
    assert [expected in warning for warning in found] == [True] * bool(multiple)
    assert not about_vllm(streamq.plan(source, recipe=recipe, runtime="transformers").warnings)
    if multiple:
        with pytest.raises(streamq.InputError, match="GPU kernels"):
            streamq.plan(source, recipe=recipe, runtime="vllm", strict=True)


def test_tensor_parallelism_may_not_cut_groups(tmp_path):
    source = generate(tmp_path / "source", "llama", hidden=256, width=256)
    [note] = about_vllm(streamq.plan(source, runtime="vllm").notes)
    assert "--tensor-parallel-size of 4 " in note
    assert not about_vllm(streamq.plan(source, runtime="vllm", group_size=32).notes)


def test_the_note_on_mixed_groups_gives_the_cure(tmp_path):
    source = generate(tmp_path / "source", "llama", hidden=192, width=256)
    [note] = [note for note in streamq.plan(source, recipe="W4A16").notes if "mixture" in note]
    assert "--group-size 64" in note
    assert not any(
        "mixture" in n for n in streamq.plan(source, recipe="W4A16", group_size=64).notes
    )
    ruled = streamq.plan(source, recipe="W4A16", rule="down_proj=W8A16")
    assert not any("--group-size" in note for note in ruled.notes)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"to": "gguf", "runtime": "vllm"}, "Leave out --runtime, or --to compressed-tensors or"),
        ({"recipe": "W4A16", "runtime": "sglang"}, "Give --runtime vllm or transformers."),
    ],
)
def test_a_runtime_that_the_target_lacks(options, cure, shared_model):
    with pytest.raises(streamq.InputError, match=cure):
        streamq.plan(shared_model, **options)


def test_the_runtime_is_part_of_the_job(shared_model, tmp_path):
    output = tmp_path / "out"
    first = streamq.quantize(shared_model, output, runtime="vllm", method="rtn")
    again = streamq.plan(shared_model, recipe=output / "streamq-manifest.json")
    assert again.fingerprint == first.fingerprint
    with pytest.raises(streamq.InputError, match="--runtime was vllm"):
        streamq.quantize(shared_model, output, to="compressed-tensors", method="rtn")


def test_an_older_job_goes_on_as_it_began(model, monkeypatch, small_pieces, tmp_path):
    options = {"recipe": "W4A16", "method": "rtn"}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    unchanged = streamq.plan(model, **options).fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(updates, "offered", lambda *_: ())
        assert streamq.plan(model, **options).fingerprint == unchanged
        streamq.quantize(with_matrices(model, PLAIN), whole, **options)
        done = interrupt(model, broken, **options)
    good = contents(whole)

    resumed = streamq.quantize(model, broken, **options)
    assert (resumed.pieces_resumed, contents(broken)) == (done, good)
    assert "--restart" in about_vllm(resumed.warnings)[0]
    file = whole / "model.safetensors"
    flip_bit(file, 8 * (file.stat().st_size - 5))
    assert streamq.verify(whole, source=model, repair=True).repaired
    assert contents(whole) == good

    assert not about_vllm(streamq.quantize(model, whole, restart=True, **options).warnings)
    assert manifest_of(whole)["settings"]["updates"]
    assert streamq.verify(whole, source=model).ok
