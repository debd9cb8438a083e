"""The large MoE families' configs: as published, with keys left out, and bad ones."""

import functools
import json

import numpy as np
import pytest
from moe_checks import check_layout, dropped
from oracles import (
    mlx_logits,
    relative_error,
    torch_logits,
    transformers,
)
from support.files import edit_json, edit_tensors
from tiny_moe_models import as_published, build, saved, with_published_names

import streamq


@pytest.fixture
def save_model(shared_model, tmp_path):
    return functools.partial(saved, tmp_path / "source", shared_model)


PUBLISHED_EXTRAS = {
    "deepseek": ["model.layers.2.eh_proj.weight", "model.layers.2.mlp.experts.0.up_proj.weight"],
    "kimi wrapped": ["mm_projector.pre_norm.weight"],
    "glm": ["model.layers.2.shared_head.norm.weight", "model.layers.2.embed_tokens.weight"],
    "gpt-oss": [],
    "qwen wrapped, fused": ["mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"],
    "gemma moe wrapped": ["model.embed_audio.embedding_projection.weight"],
    "gemma sharing keys": [
        f"model.layers.3.self_attn.{part}.weight" for part in ("k_proj", "v_proj", "k_norm")
    ],
}


@pytest.mark.parametrize("case", PUBLISHED_EXTRAS)
def test_checkpoints_as_published(case, save_model, tmp_path):
    model, source = save_model(case)
    extras = {name: np.ones((4, 4), np.float32) for name in PUBLISHED_EXTRAS[case]}
    edit_json(source / "config.json", as_published)
    edit_tensors(source, with_published_names)
    edit_tensors(source, lambda tensors: tensors.update(extras))
    check_layout(model, source, tmp_path / "out")
    assert dropped(tmp_path / "out") >= set(extras)


def without_defaults(config):
    usual = transformers.AutoConfig.for_model(config["model_type"]).to_dict()
    for key in [key for key in config if key != "model_type" and usual.get(key) == config[key]]:
        del config[key]


@pytest.mark.parametrize(
    ("case", "usual"),
    [
        ("deepseek", {"n_routed_experts": 32, "n_group": 8, "routed_scaling_factor": 2.5}),
        ("glm fused", {"routed_scaling_factor": 1.0, "num_experts_per_tok": 8}),
        ("qwen", {"num_experts_per_tok": 8}),
        ("gemma untied, one head size", {}),
    ],
)
def test_defaults_are_those_of_transformers(case, usual, save_model, tmp_path):
    model, source = save_model(case, **usual, rope_parameters=None)
    edit_json(source / "config.json", without_defaults)
    check_layout(model, source, tmp_path / "out")


def test_the_usual_rope_of_gpt_oss_is_written_out_and_warned_of(save_model, tmp_path):
    _, source = save_model("gpt-oss")
    edit_json(source / "config.json", lambda config: config.pop("rope_parameters"))
    result = streamq.quantize(source, tmp_path / "out", bits=16)
    assert any("truncate" in warning for warning in result.warnings)
    # All that mlx-lm does differently is to round the ends of the ramp.
    usual = transformers.AutoConfig.from_pretrained(source).rope_parameters
    expected = torch_logits(build("gpt-oss", rope_parameters=usual | {"truncate": True}))
    assert relative_error(mlx_logits(tmp_path / "out"), expected) <= 1e-4


def test_the_wrapper_says_where_a_turn_ends(save_model, tmp_path):
    _, source = save_model("gemma moe wrapped")
    edit_json(source / "config.json", lambda config: config.update(eos_token_id=[1, 106]))
    streamq.quantize(source, tmp_path / "out", bits=16)
    assert json.loads((tmp_path / "out/config.json").read_text())["eos_token_id"] == [1, 106]


REFUSED = [
    ("deepseek", {"first_k_dense_replace": "one"}, "first_k_dense_replace is 'one'"),
    ("deepseek", {"q_lora_rank": None}, "q_a_proj.weight is present"),
    ("deepseek", {"qk_rope_head_dim": None}, "qk_rope_head_dim is missing"),
    ("deepseek", {"topk_method": "greedy"}, "cannot load deepseek_v3 with topk_method = greedy"),
    ("glm", {"num_experts_per_tok": 1}, "num_experts_per_tok = 1"),
    ("glm", {"rope_parameters": 3}, "rope_parameters is 3"),
    ("gpt-oss", {"layer_types": 2 * ["full_attention"]}, "only one kind of layer"),
    ("gpt-oss", {"layer_types": ["full_attention"]}, "as long as num_hidden_layers"),
    ("gpt-oss", {"num_hidden_layers": 2**39, "layer_types": None}, "num_hidden_layers is"),
    ("qwen", {"layer_types": [[], 3]}, "layer_types is"),
    ("qwen", {"layer_types": None, "full_attention_interval": 0}, "full_attention_interval is 0"),
    ("gemma moe", {"top_k_experts": None}, "top_k_experts is missing"),
    ("gemma moe", {"enable_moe_block": False}, "the config has no such weight"),
    ("gemma moe", {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
    ("gemma moe", {"per_layer_config": [1]}, "per_layer_config is"),
    ("gemma moe", {"per_layer_config": {"0": {"sliding_window": 4}}}, "sets layer 0 apart"),
    ("gemma moe", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters is"),
    ("gemma moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
]


@pytest.mark.parametrize(("case", "changes", "message"), REFUSED)
def test_configs_that_are_refused(case, changes, message, save_model, tmp_path):
    _, source = save_model(case)
    edit_json(source / "config.json", lambda config: config.update(changes))
    with pytest.raises(streamq.InputError, match=message):
        streamq.quantize(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_irregular_linear_attention_is_refused(save_model):
    _, source = save_model("qwen", layer_types=["full_attention", "linear_attention"])
    with pytest.raises(streamq.InputError, match="no regular full attention"):
        streamq.plan(source)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("deepseek", "rope_interleave", False),
        ("glm", "rope_scaling", {"rope_type": "yarn", "factor": 2.0}),
        ("gpt-oss", "swiglu_limit", 5.0),
        ("gemma moe", "hidden_activation", "silu"),
    ],
)
def test_settings_that_mlx_lm_ignores_are_warned_of(case, key, value, save_model):
    _, source = save_model(case)
    edit_json(source / "config.json", lambda config: config.update({key: value}))
    assert any(f"ignores {key}" in warning for warning in streamq.plan(source).warnings)


def test_a_layer_that_mlx_lm_would_discard_is_refused(save_model):
    _, source = save_model("deepseek", num_hidden_layers=62, first_k_dense_replace=62)
    with pytest.raises(streamq.InputError, match="more than 61 layers"):
        streamq.plan(source)
