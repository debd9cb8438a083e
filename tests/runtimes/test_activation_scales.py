"""Static scales of activations and of the cache: how they are measured, written and kept."""

import json
import math
import pickle
import shutil
from contextlib import nullcontext
from functools import partial
from unittest import mock

import msgspec
import numpy as np
import pytest

pytest.importorskip("compressed_tensors")

import server_families
import torch
from compressed_oracle import block_of, decoded_tensors, distance, load, logits, tensors_in, tiny
from compressed_tensors.quantization import QuantizationArgs
from streamed import opened
from support.activations import TOKENS, calibration_for, quantize_on_text
from support.files import (
    contents,
    edit_json,
    edit_tensors,
    flip_bit,
    looks_finished,
    manifest_of,
    raw_tensors,
)
from support.interrupting import interrupt
from support.plans import plan_of
from support.recipes import codecs_of, recipe_file

import streamq
from streamq.engine.conversion import Conversion
from streamq.evaluation.outputs import open_output
from streamq.forward.activation_peaks import ActivationPeaks
from streamq.forward.forward_pass import ForwardPass
from streamq.methods.gptq import model as gptq_model
from streamq.methods.gptq.progress import save_progress
from streamq.planning.plan import activation_scales_of

LAYER = "model.layers.1"
DOWN = f"{LAYER}.mlp.down_proj"
CACHED = {"kv_cache": "fp8"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    sizes = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    return tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", **sizes)


def work_for(source, **options):
    calibration_for(source, source.parent)
    return Conversion(plan_of(source, **{"recipe": "FP8"} | options))


def found_in(source, tokens=TOKENS, with_cache=True):
    """By a plain forward pass, with no job."""
    model, values = opened(source)
    forward, peaks = ForwardPass(model, tokens), ActivationPeaks()
    states, calls = forward.start(values)
    for layer in forward.layers:
        with peaks.of_cache(layer) if with_cache else nullcontext():
            forward.advance(layer, values, states, calls, peaks)
    return peaks.found


def scales_in(output):
    endings = ".input_scale", ".input_global_scale", ".k_scale", ".v_scale"
    return {name: float(own) for name, own in tensors_in(output).items() if name.endswith(endings)}


def scales_in_whole_model(source, preset, tokens=TOKENS):
    """Of linear layers and caches, from transformers alone."""
    model, scales = load(source, dtype=torch.float32), {}

    def record(name, _, inputs):
        peak = float(inputs[0].abs().max())
        if preset == "NVFP4":
            scales[f"{name}.input_global_scale"] = 2688 / peak
        else:
            scales[f"{name}.input_scale"] = peak / 448

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(partial(record, name))
    with torch.no_grad():
        cache = model(torch.from_numpy(tokens).view(1, -1), use_cache=True).past_key_values
    for number, layer in enumerate(cache.layers):
        for letter, own in ("k", layer.keys), ("v", layer.values):
            scales[f"model.layers.{number}.self_attn.{letter}_scale"] = float(own.abs().max()) / 448
    return scales


def scales_from(source, found, **options):
    work = work_for(source, **options)
    work.take_activation_peaks(found)
    return activation_scales_of(work.layout.tensors)


def test_the_peaks_are_those_of_the_whole_model_and_of_its_real_cache(llama):
    model, expected = load(llama, dtype=torch.float32), {}
    for name, module in model.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(
                lambda _, args, key=f"{name}.weight": expected.update({key: args[0].abs().max()})
            )
    with torch.no_grad():
        cache = model(torch.from_numpy(TOKENS), use_cache=True).past_key_values
    for number, layer in enumerate(cache.layers):
        name = f"layers.{number}.self_attn.k_proj.weight"
        expected[f"{name}:keys"] = layer.keys.abs().max()
        expected[f"{name}:values"] = layer.values.abs().max()
    assert found_in(llama) == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-4)


@pytest.mark.parametrize("preset", ["FP8", "NVFP4"])
def test_a_job_writes_the_scales_of_the_unrounded_model(preset, llama, tmp_path):
    quantize_on_text(llama, tmp_path / "out", recipe=preset, **CACHED)
    expected = scales_in_whole_model(llama, preset)
    rounding = 2**-7 if preset == "NVFP4" else 2**-8  # To BF16, twice for a global scale.
    assert scales_in(tmp_path / "out") == pytest.approx(expected, rel=rounding)


def test_findings_travel_and_merge_by_their_maximum(moe):
    merged = ActivationPeaks()
    for tokens in TOKENS:
        part = found_in(moe, tokens[None])
        assert pickle.loads(pickle.dumps(part)) == part
        merged.merge(msgspec.json.decode(msgspec.json.encode(part), type=dict[str, float]))
    assert merged.found == pytest.approx(found_in(moe), rel=1e-4)


def test_the_observer_takes_any_inputs(llama):
    weight, peaks = opened(llama)[0].weights[-1], ActivationPeaks()
    for inputs in torch.empty(0, 4), torch.empty(2, 4, device="meta"):
        peaks(weight, inputs)
    assert not peaks.found
    for inputs in torch.tensor([[1, -3]]).bfloat16(), torch.ones(2, 2, 2, requires_grad=True):
        peaks(weight, inputs)
    assert list(peaks.found.values()) == [3.0]


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_inputs_that_are_not_finite_survive_merging_and_are_refused(bad, llama):
    weight = next(w for w in opened(llama)[0].weights if w.stored.name == f"{DOWN}.weight")
    peaks = ActivationPeaks()
    peaks(weight, torch.tensor([1.0, bad]))
    peaks.merge(found_in(llama))
    with pytest.raises(streamq.InputError, match=f"{DOWN}.weight are not finite"):
        scales_from(llama, msgspec.json.decode(msgspec.json.encode(peaks.found)))


@pytest.mark.parametrize("preset", ["FP8", "NVFP4"])
@pytest.mark.parametrize("peak", [0.0, 1e-40])
def test_inputs_of_nothing_get_a_scale_of_one(preset, peak, llama):
    scales = scales_from(llama, dict.fromkeys(found_in(llama), peak), recipe=preset, **CACHED)
    assert set(scales.inputs.values()) == {1.0}
    assert set(scales.caches.values()) == {(1.0, 1.0)}


def test_experts_that_no_token_reached_have_the_scales_of_their_layer(moe, tmp_path):
    tokens = TOKENS[:1, :2]  # They reach at most 4 of 16.
    result = quantize_on_text(moe, tmp_path / "out", tokens, recipe="FP8")
    assert any("got no token" in warning for warning in result.warnings)
    scales, found = scales_in(tmp_path / "out"), found_in(moe, tokens)
    for part in "gate", "up", "down":
        (scale,) = {scales[f"{LAYER}.mlp.experts.{n}.{part}_proj.input_scale"] for n in range(16)}
        peak = found[f"layers.1.mlp.experts.*.{part}_proj.weight"]
        # Besides the scale, a job rounds its experts' inputs and outputs to BF16.
        assert scale == pytest.approx(peak / 448, rel=2**-7)


def test_fused_experts_get_the_scales_of_separate_ones(moe, tmp_path):
    load(moe).save_pretrained(tmp_path / "fused", save_original_format=False)
    quantize_on_text(moe, tmp_path / "expected", recipe="FP8")
    quantize_on_text(tmp_path / "fused", tmp_path / "out", recipe="FP8")
    assert scales_in(tmp_path / "out") == scales_in(tmp_path / "expected") != {}


@pytest.mark.parametrize("preset", ["FP8", "NVFP4"])
def test_an_identity_passes_the_inputs_of_kv_b_proj_exactly(preset, tmp_path):
    source = server_families.saved(tmp_path, "deepseek_v3")
    names = found_in(source, with_cache=False)
    for peak in 0.0, 0.3, 1.8, 37.0, 448.0:
        scales = scales_from(source, dict.fromkeys(names, peak), recipe=preset).inputs
        scale = scales[f"{LAYER}.self_attn.kv_b_proj.weight"]
        # In NVFP4, 1 is the code 6 times its group's scale.
        one = 1 / scale if preset == "FP8" else scale / 6
        assert float(torch.tensor(one).to(torch.float8_e4m3fn)) == one
        assert max(peak, 1) <= 448 / one < 2 * max(peak, 1)


def test_peaks_of_both_kinds_compose_and_move_nothing(llama):
    found, works = found_in(llama), [work_for(llama, recipe="NVFP4", **CACHED) for _ in range(2)]
    plan = works[0].plan
    peaks = {index: 1.0 + index for group in plan.scale_groups for index in group}
    works[0].take_peaks(peaks)
    assert works[0].plan.lacks_activations
    works[0].take_activation_peaks(found)
    works[1].take_activation_peaks(found)
    works[1].take_peaks(peaks)
    assert works[0].plan.files == works[1].plan.files != plan.files
    after = works[0].plan
    assert after.needs_activations
    assert not after.lacks_activations
    assert (after.fingerprint, after.files.parts) == (plan.fingerprint, plan.files.parts)
    assert after.output_bytes == plan.output_bytes


@pytest.mark.parametrize(
    ("options", "needs"),
    [
        ({"recipe": "W8A8"}, False),
        ({"recipe": "NVFP4A16"}, False),
        ({"recipe": "W4A16", "rule": "down_proj=FP8"}, True),
        ({"recipe": "W4A16", **CACHED}, True),
    ],
)
def test_headers_say_whether_the_model_must_run(options, needs, llama):
    assert work_for(llama, **options).plan.needs_activations == needs


@pytest.mark.parametrize("method", ["rtn", "search", "tune"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"recipe": "FP8"}, "FP8"),
        ({"recipe": "NVFP4"}, "NVFP4"),
        ({"recipe": "W4A16", "rule": "down_proj=ct-nvfp4-a4"}, "ct-nvfp4-a4"),
        ({"recipe": "W8A8", **CACHED}, "--kv-cache"),
    ],
)
def test_another_method_is_refused_before_the_source_is_read(options, cause, method, tmp_path):
    with pytest.raises(streamq.InputError, match=f"^{cause} needs scales .* only --method gptq"):
        streamq.quantize(tmp_path / "absent", tmp_path / "out", method=method, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("kind", "preset"), [("llama", "NVFP4"), ("moe", "FP8")])
def test_an_interrupted_job_resumes_to_the_same_bytes(kind, preset, request, tmp_path):
    source = request.getfixturevalue(kind)
    options = {"recipe": preset, "workers": 1, **CACHED, **calibration_for(source, tmp_path)}
    streamq.quantize(source, tmp_path / "whole", **options)

    def stop(stage, done, total):
        if stage == "gptq" and done > 0.7 * total:
            raise KeyboardInterrupt

    def resume(output):
        """Gives the layers that it ran."""
        assert not looks_finished(output)
        with mock.patch.object(gptq_model, "save_progress", wraps=save_progress) as after_a_layer:
            streamq.quantize(source, output, **options)
        assert contents(output) == contents(tmp_path / "whole")
        return after_a_layer.call_count

    with pytest.raises(KeyboardInterrupt):
        streamq.quantize(source, tmp_path / "in the pass", progress=stop, **options)
    assert resume(tmp_path / "in the pass") == 1
    interrupt(source, tmp_path / "writing", **options)
    assert resume(tmp_path / "writing") == 0


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_nvfp4_from_nvfp4a16_stays_near_it_and_gets_its_scales(kind, request, tmp_path):
    """No NVFP4 source is repacked: its weights are decoded to BF16, and rounded again."""
    source, first, second = request.getfixturevalue(kind), tmp_path / "first", tmp_path / "second"
    streamq.quantize(source, first, recipe="NVFP4A16", method="rtn")
    assert quantize_on_text(first, second, recipe="NVFP4", **CACHED).relative_error < 2**-8
    assert streamq.verify(second, source=first).ok
    streamq.dequantize(first, tmp_path / "back")
    quantize_on_text(tmp_path / "back", tmp_path / "anew", recipe="NVFP4", **CACHED)
    assert scales_in(second) == scales_in(tmp_path / "anew") != {}


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_a_job_that_repacks_every_weight_only_measures(kind, request, tmp_path):
    source, first, second = request.getfixturevalue(kind), tmp_path / "first", tmp_path / "second"
    streamq.quantize(source, first, recipe="MXFP4A16", method="rtn")
    quantize_on_text(first, second, recipe="MXFP4A16", **CACHED)
    scales, after = scales_in(second), raw_tensors(second)
    assert {name: own for name, own in after.items() if name not in scales} == raw_tensors(first)
    assert streamq.verify(second, source=first).ok
    streamq.dequantize(first, tmp_path / "back")
    expected = scales_in_whole_model(tmp_path / "back", "FP8")
    assert len(scales) == 4
    assert scales == pytest.approx({name: expected[name] for name in scales}, rel=2**-7)
    (second / "streamq-manifest.json").unlink()
    with pytest.raises(streamq.StreamqError, match="it held scales"):
        streamq.verify(second, source=first, repair=True)
    assert not (second / "streamq-manifest.json").exists()


@pytest.mark.parametrize("lost", ["layers.1.mlp.down_proj", ":values"])
def test_a_peak_that_is_missing_is_named(lost, llama):
    found = {name: peak for name, peak in found_in(llama).items() if lost not in name}
    with pytest.raises(streamq.InputError, match=r"did not show the .* model\.layers"):
        scales_from(llama, found, **CACHED)


@pytest.mark.parametrize("preset", ["FP8", "NVFP4"])
def test_verify_repair_and_export_keep_the_scales(preset, llama, tmp_path):
    output, store = tmp_path / "out", tmp_path / "out.zarr"
    for place in output, store:
        quantize_on_text(llama, place, recipe=preset, **CACHED)
        assert streamq.verify(place, source=llama).ok
    good = contents(output)
    streamq.export(store, tmp_path / "exported")
    assert contents(tmp_path / "exported") == good
    (file,) = (file for file in manifest_of(output)["files"] if file.get("header_size"))
    flip_bit(output / file["name"], 8 * file["header_size"] - 1)  # In the last of the scales.
    assert not streamq.verify(output).ok
    assert streamq.verify(output, source=llama, repair=True).ok
    assert contents(output) == good
    assert quantize_on_text(llama, output, recipe=preset, **CACHED).already_finished


@pytest.fixture(scope="module")
def finished(llama, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished") / "out"
    quantize_on_text(llama, output, recipe="NVFP4", **CACHED)
    return output


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_header_or_a_config_is_repaired_without_the_text(name, llama, finished, tmp_path):
    output = shutil.copytree(finished, tmp_path / "out")
    flip_bit(output / name, 8 * 20)
    assert not streamq.verify(output).ok
    assert streamq.verify(output, source=llama, repair=True).ok
    assert contents(output) == contents(finished)


def test_a_repair_without_the_manifest_is_refused(llama, finished, tmp_path):
    output = shutil.copytree(finished, tmp_path / "out")
    (output / "streamq-manifest.json").unlink()
    before = contents(output)
    with pytest.raises(streamq.StreamqError, match=r"manifest cannot be made again.* --restart"):
        streamq.verify(output, source=llama, repair=True)
    assert contents(output) == before


@pytest.mark.parametrize("preset", ["FP8", "NVFP4", "W8A8"])
def test_eval_and_dequantize_read_the_weights(preset, llama, tmp_path):
    output = tmp_path / "out"
    quantize_on_text(llama, output, recipe=preset, **CACHED)
    streamq.dequantize(output, tmp_path / "back")
    back, expected = tensors_in(tmp_path / "back"), decoded_tensors(output)
    torch.testing.assert_close(back, expected, rtol=2**-7, atol=0)
    model = opened(llama)[0]
    read = open_output(output, model)
    activations, cache = read.notes
    assert "activations, which is not simulated" in activations
    assert "KV cache" in cache
    for weight in model.weights:
        np.testing.assert_allclose(read(weight), expected[weight.stored.name].float(), 2**-7)


def test_transformers_quantizes_the_cache_by_our_scales(llama, tmp_path):
    for name, options in ("plain", {"method": "gptq"}), ("cached", CACHED):
        quantize_on_text(llama, tmp_path / name, recipe="W8A16", **options)
    scheme = QuantizationArgs(**block_of(tmp_path / "cached")["kv_cache_scheme"])
    assert scheme == QuantizationArgs(num_bits=8, type="float", strategy="tensor")
    attention = load(tmp_path / "cached").get_submodule(f"{LAYER}.self_attn")
    found = found_in(llama, TOKENS.reshape(1, -1))
    for scale, kind in (attention.k_scale, "keys"), (attention.v_scale, "values"):
        peak = found[f"layers.1.self_attn.k_proj.weight:{kind}"]
        assert scale.item() == pytest.approx(peak / 448, rel=2**-8)
    assert 0.01 < distance(logits(tmp_path / "cached"), logits(tmp_path / "plain")) < 0.1


@pytest.mark.slow_except("nemotron_h", "qwen3_5_moe_text")
@pytest.mark.parametrize(
    "case", [case for case in server_families.CASES if not case.startswith(("deepseek", "gemma4"))]
)
def test_each_family_runs_with_static_scales_and_a_cache(case, tmp_path):
    source = server_families.saved(tmp_path / "source", case)
    quantize_on_text(source, tmp_path / "out", recipe="FP8", **CACHED)
    assert distance(logits(tmp_path / "out"), logits(source)) < 0.25


@pytest.mark.parametrize("case", ["deepseek_v3", "deepseek_v4"])
def test_a_latent_cache_is_refused(case, tmp_path):
    source = server_families.saved(tmp_path, case)
    with pytest.raises(streamq.InputError, match=r"latent vector\. Leave out --kv-cache"):
        work_for(source, **CACHED)


def test_a_borrowed_cache_is_refused(tmp_path):
    settings = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 64}
    settings |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
    source = tiny(tmp_path, "gemma4_text", vocab_size_per_layer_input=128, **settings)
    with pytest.raises(streamq.InputError, match=r"layers\.2\.self_attn borrows the keys"):
        work_for(source, **CACHED)


def test_a_cache_needs_quantized_weights(llama):
    with pytest.raises(streamq.InputError, match="goes with quantized weights"):
        work_for(llama, recipe=None, to="compressed-tensors", bits=16, **CACHED)


@pytest.mark.parametrize(
    ("preset", "codec", "other"),
    [("FP8", "ct-fp8-tensor-a8", "ct-fp8-channel-a8"), ("NVFP4", "ct-nvfp4-a4", "ct-nvfp4")],
)
def test_what_the_pass_does_not_run_gets_a_codec_without_a_scale(preset, codec, other, tmp_path):
    source = server_families.saved(tmp_path / "source", "glm4_moe")

    def add_prediction_layer(tensors):
        own = {n.replace(".layers.1.", ".layers.2."): t for n, t in tensors.items() if LAYER in n}
        tensors.update(own)

    edit_tensors(source, add_prediction_layer)
    edit_json(source / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    result = quantize_on_text(source, tmp_path / "out", recipe=preset, rule=f"lm_head={codec}")
    codecs = {
        output["name"]: output["codec"] for output in manifest_of(tmp_path / "out")["outputs"]
    }
    expert = "model.layers.{}.mlp.experts.0.up_proj.weight".format
    assert [codecs[name] for name in (expert(1), expert(2), "lm_head.weight")] == [
        codec,
        other,
        other,
    ]
    assert not any("by one scheme" in warning for warning in result.warnings)


@pytest.mark.parametrize("to", ["mlx", "gguf", "auto-round", "safetensors", "bf16"])
def test_other_targets_refuse_static_scales(to, llama):
    with pytest.raises(streamq.InputError):
        work_for(llama, recipe=None, to=to, rule="down_proj=FP8")


def test_words_that_a_release_knew_keep_their_meaning(llama, tmp_path, monkeypatch):
    for word in "nvfp4", "NVFP4":
        for to, codec in ("mlx", "nvfp4"), ("compressed-tensors", "ct-nvfp4"):
            assert codecs_of(llama, to=to, rule=f"down_proj={word}")[DOWN] == codec
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fp8").mkdir()
    assert codecs_of(llama, recipe="fp8")[DOWN] == "ct-fp8-tensor-a8"
    config = {"config_groups": {"W4A16": ["Linear"]}}
    shutil.move(recipe_file(tmp_path, config), tmp_path / "nvfp4")
    assert codecs_of(llama, recipe="nvfp4")[DOWN] == "ct-int4-g128"


@pytest.mark.parametrize("preset", ["FP8", "NVFP4", "W8A8"])
def test_our_config_serves_as_a_recipe(preset, llama, tmp_path):
    config = json.loads(work_for(llama, recipe=preset).read_file("config.json"))
    assert codecs_of(llama, recipe=recipe_file(tmp_path, config)) == codecs_of(llama, recipe=preset)
