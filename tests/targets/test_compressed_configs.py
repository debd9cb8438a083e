"""Configs and reports for the odd layers, dtypes and recipes that compressed targets meet."""

import json
import re

import pytest
from generate_checkpoint import generate
from support import quantized_sources
from support.files import edit_tensors
from support.recipes import recipe_file

import streamq

PROJECTION = "model.altup_unembed_projections.0"


def config_of(output):
    return json.loads((output / "config.json").read_text())


@pytest.mark.parametrize("rule", [(), "lm_head=FP8_DYNAMIC"])
def test_a_linear_layer_named_like_an_embedding_is_ignored(rule, model, tmp_path):
    names = PROJECTION, "model.time_emb"
    edit_tensors(model, lambda t: t.update({f"{n}.weight": t["lm_head.weight"] for n in names}))
    streamq.quantize(model, tmp_path / "out", recipe="FP8_DYNAMIC", rule=rule)
    ignored = config_of(tmp_path / "out")["quantization_config"]["ignore"]
    for name in names:
        assert name in ignored or any(re.match(p[3:], name) for p in ignored if p[:3] == "re:")


def test_reports_on_a_quantized_source(tmp_path):
    source = generate(tmp_path / "model", experts=2)
    quantized_sources.requantized(source, quantized_sources.kimi_int4)
    plan = streamq.plan(source, recipe="FP8_DYNAMIC")
    assert any("quantized again as ct-fp8-channel-a8" in note for note in plan.notes)
    [warning] = [warning for warning in plan.warnings if "adds both" in warning]
    assert "As ct-int4-g32 they are repacked without loss" in warning


@pytest.mark.parametrize(("preset", "dtype"), [("MXFP4A16", "bfloat16"), ("W8A16", "float16")])
def test_the_dtype_is_that_which_the_library_decodes_to(preset, dtype, tmp_path):
    source = generate(tmp_path / "model", "llama", dtype="F16")
    streamq.quantize(source, tmp_path / "out", recipe=preset)
    assert config_of(tmp_path / "out")["torch_dtype"] == dtype


def test_auto_round_needs_a_quantized_layer(shared_model):
    with pytest.raises(streamq.InputError, match="nothing within the numbered layers"):
        streamq.plan(shared_model, to="auto-round", rule=["layers=copy", "lm_head=MXFP8"])


def test_a_recipe_whose_exclusions_alone_match_is_refused(shared_model, tmp_path):
    weights = {"num_bits": 8, "type": "int", "strategy": "group", "group_size": 64}
    groups = {"only": {"targets": ["re:.*nothing"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}
    with pytest.raises(streamq.InputError, match="matches no tensor"):
        streamq.plan(shared_model, recipe=recipe_file(tmp_path, config))


def test_our_auto_round_config_fits_a_tied_model_again(tmp_path):
    source = generate(tmp_path / "model", "llama", tie_word_embeddings=True)
    streamq.quantize(source, tmp_path / "out", to="auto-round")
    assert streamq.plan(source, recipe=tmp_path / "out/config.json").unmatched_rules == []


def test_an_embedding_or_a_tied_head_as_a_target_is_reported(tmp_path):
    source = generate(tmp_path / "model", "llama", width=128, tie_word_embeddings=True)
    weights = {"num_bits": 8, "type": "int", "strategy": "group", "group_size": 64}
    groups = {"all": {"targets": ["Linear", "re:.*embed_tokens", "lm_head"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    head, embedding = streamq.plan(source, recipe=recipe_file(tmp_path, config)).warnings
    assert "match no tensor: lm_head" in head
    assert "an embedding, not a linear layer" in embedding
    config["ignore"] = ["lm_head", "model.embed_tokens"]
    assert not streamq.plan(source, recipe=recipe_file(tmp_path, config)).warnings
