"""FP8 as makers publish it: scales that are not what the config says, and scales of activations."""

import shutil

import numpy as np
import pytest
from support import quantized_sources as sources
from support.files import contents, edit_json, flip_bit, raw_tensors
from support.targets import TARGETS, options_for, tiny_model

import streamq
from streamq import notices
from streamq.planning import decisions

LARGER = "The output is larger than the source"
UE8M0 = sources.BLOCKS[sources.deepseek_v32]


def rewritten(folder, packer, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sources.BLOCKS, packer, block)
        return sources.requantized(folder, packer)


def with_one_odd_scale(random, name, shape):
    stored, values = sources.deepseek_v32(random, name, shape)
    if "o_proj" in name:
        stored[f"{name}_scale_inv"][-1, -1] *= 1.5
    return stored, values


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("plain") / "model", layers=1)


@pytest.fixture
def source(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "source")


@pytest.mark.parametrize("target", [*TARGETS, "safetensors"])
def test_the_default_finishes_where_scales_are_not_powers_of_two(target, source, tmp_path):
    rewritten(source, with_one_odd_scale, UE8M0)
    options = {"to": target, "method": "rtn"} | ({"bits": 16} if target == "bf16" else {})
    result = streamq.quantize(source, tmp_path / "out", **options)
    assert not any(note.endswith("loss as mxfp8.") for note in result.notes)
    assert any(LARGER in warning for warning in result.warnings) == (target == "auto-round")
    assert streamq.verify(tmp_path / "out", source=source).ok


def test_mxfp8_on_request_repacks_the_tensors_that_allow_it(source, tmp_path):
    exact, output = rewritten(source, with_one_odd_scale, UE8M0), tmp_path / "out"
    notes = streamq.quantize(source, output, to="safetensors", rule="*_proj*=mxfp8").notes
    assert "1 tensor(s) of the quantized source: decoded, and quantized again as mxfp8." in notes
    name = "model.layers.0.self_attn.q_proj.weight"
    np.testing.assert_array_equal(streamq.open(output)[name], exact[name])
    good, [shard] = contents(output), output.glob("*.safetensors")
    flip_bit(shard, 4 * shard.stat().st_size)
    assert streamq.verify(output, source=source, repair=True).repaired
    assert contents(output) == good


def test_reading_the_scales_changes_no_job_that_repacks_nothing(source, monkeypatch):
    rewritten(source, with_one_odd_scale, UE8M0)
    checked = streamq.plan(source, recipe="W4A16")
    assert any("not powers of two" in note for note in checked.notes)
    monkeypatch.setattr(decisions, "with_true_scales", lambda checkpoint, _: checkpoint)
    assert streamq.plan(source, recipe="W4A16").fingerprint == checked.fingerprint


@pytest.mark.parametrize("packer", [sources.deepseek_v32, sources.deepseek_v4, sources.kimi_int4])
def test_a_larger_output_is_announced_before_any_work(packer, source, tmp_path):
    sources.requantized(source, packer)
    for target in (*TARGETS[:-1], "safetensors"):
        plan = streamq.plan(source, to=target)
        stored = sum(len(tensor["data"]) for tensor in raw_tensors(source).values())
        is_larger = sum(group.bytes for group in plan.groups) > stored
        assert any(LARGER in warning for warning in plan.warnings) == is_larger
    events = []
    with notices.heard_by(events.append):
        streamq.quantize(source, tmp_path / "out", progress=lambda stage, *_: events.append(stage))
    assert LARGER in events[0]


def per_tensor(scale, shape, *others):
    def packer(random, name, size):
        codes = (60 * random.standard_normal(size)).clip(-448, 448).astype(sources.E4M3)
        module, value = name.removesuffix("weight"), np.float32(random.uniform(5e-4, 2e-3))
        grid = (size[0], 1) if shape == "rows" else shape
        stored = {name: codes, module + scale: np.full(grid, value)}
        stored |= {module + other: np.full((), np.nan, np.float32) for other in others}
        return stored, codes.astype(np.float32) * value

    return packer


SPELLINGS = {
    "Ministral": ("fp8", per_tensor("weight_scale_inv", (), "activation_scale")),
    "Mistral's own": ("fp8", per_tensor("qscale_weight", (1,), "qscale_act")),
    "AutoFP8": ("fp8", per_tensor("weight_scale", (1,), "input_scale", "output_scale", "kv_scale")),
    "ModelOpt": ("modelopt", per_tensor("weight_scale", (), "input_scale", "k_scale")),
    "FBGEMM": ("fbgemm_fp8", per_tensor("weight_scale", "rows", "input_scale_ub")),
    "compressed-tensors": (
        "compressed-tensors",
        per_tensor("weight_scale", (1,), "input_scale", "input_zero_point"),
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_scales_gives_the_job_of_the_weights(spelling, source, plain, tmp_path):
    method, packer = SPELLINGS[spelling]
    exact = rewritten(source, packer, {"quant_method": method, "weight_block_size": None})
    for target in TARGETS:
        found, expected = (streamq.plan(each, **options_for(target)) for each in (source, plain))
        assert [(g.name, g.codec) for g in found.groups] == [
            (g.name, g.codec) for g in expected.groups
        ]
        assert found.dropped
    streamq.dequantize(source, tmp_path / "out")
    arrays = streamq.open(tmp_path / "out")
    assert arrays.keys() == exact.keys()
    name = "model.layers.0.self_attn.o_proj.weight"
    np.testing.assert_allclose(arrays[name], exact[name], rtol=2**-8)


def test_modelopt_may_declare_itself_in_a_file_of_its_own(source):
    rewritten(source, SPELLINGS["ModelOpt"][1], {})
    edit_json(source / "config.json", lambda config: config.pop("quantization_config"))
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert "hf_quant_config.json" not in streamq.plan(source).files


def test_rescaled_inputs_are_refused_as_such(source):
    rewritten(source, per_tensor("weight_scale", (), "pre_quant_scale"), {"quant_algo": "FP8"})
    with pytest.raises(streamq.InputError, match="pre_quant_scale rescales a layer's inputs"):
        streamq.plan(source)
