"""Families that streamq does not know: by generic rules, and by a user's file."""

import shutil

import pytest
from oracles import (
    load_in_torch,
    mlx_logits,
    put_decoded_weights,
    relative_error,
    torch,
    torch_logits,
    transformers,
)

import streamq

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
OLMOE = """
extends = ["qwen3_moe"]
name = "olmoe"
aliases = { intermediate_size = "moe_intermediate_size" }

[weights.attention_q_norm]
shape = ["hidden_size"]

[weights.attention_k_norm]
shape = ["num_key_value_heads*head_dim"]
"""


def saved(family, folder, tokenizer_folder, original=True, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(*((1, 0.3) if "norm" in name else (0, 0.1)))
    model.save_pretrained(folder, save_original_format=original)
    for file in tokenizer_folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def check(source, tmp_path, warning, **options):
    model = load_in_torch(source)
    result = streamq.quantize(source, tmp_path / "plain", bits=16, **options)
    assert any(warning in each for each in result.warnings)
    assert relative_error(mlx_logits(tmp_path / "plain"), torch_logits(model)) <= 1e-4
    assert streamq.quantize(source, tmp_path / "packed", **options).quantized_share > 0.95
    expected = torch_logits(put_decoded_weights(model, tmp_path / "packed"))
    assert relative_error(mlx_logits(tmp_path / "packed"), expected) <= 1e-5


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "ministral",
            {"tie_word_embeddings": True, "head_dim": 32, "layer_types": 2 * ["full_attention"]},
        ),
        ("phi3", {}),
        ("olmoe", {"num_experts": 12}),
        ("olmoe", {"num_experts": 12, "original": False}),
        (
            "qwen2_moe",
            {"num_experts": 12, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
        ),
    ],
)
def test_generic_rules(family, changes, shared_model, tmp_path):
    check(saved(family, tmp_path / "source", shared_model, **changes), tmp_path, "untested")


def test_a_family_file(shared_model, tmp_path):
    source = saved("olmoe", tmp_path / "source", shared_model, num_experts=12)
    (tmp_path / "olmoe.toml").write_text(OLMOE)
    check(source, tmp_path, "--family", family=tmp_path / "olmoe.toml")
    (tmp_path / "olmoe.toml").unlink()
    assert streamq.verify(tmp_path / "packed", source=source).ok


def by_layer_type(sliding_theta, **scaling):
    return {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": sliding_theta},
            "full_attention": {"rope_theta": 500.0, **scaling},
        },
    }


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("stablelm", {}),
        ("glm4", {"head_dim": 32}),
        ("gemma3_text", {"head_dim": 32, **by_layer_type(50.0, rope_type="linear", factor=8.0)}),
        ("olmo3", by_layer_type(500.0, rope_type="linear", factor=8.0)),
    ],
)
def test_rope_settings_reach_the_runtime(family, changes, shared_model, tmp_path):
    source = saved(family, tmp_path / "source", shared_model, **changes)
    streamq.quantize(source, tmp_path / "out", bits=16)
    assert relative_error(mlx_logits(tmp_path / "out"), torch_logits(load_in_torch(source))) <= 1e-4
