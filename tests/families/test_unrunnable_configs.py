"""A config that contradicts itself is refused, whatever the target."""

import pytest
from catalogue.stand_ins import published
from generate_checkpoint import write_checkpoint
from support.family_configs import FAMILIES, config_of, tensors_of

import streamq
from streamq.families.runnable import refuse_unrunnable

pytestmark = pytest.mark.quick

TARGETS = ["mlx", "jang", "gguf", "compressed-tensors", "auto-round", "bf16"]
FULL = "full_attention"


def write(folder, family, changes):
    return write_checkpoint(folder / "in", config_of(family) | changes, tensors_of(family), None)


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "olmoe", "unheard_of"])
def test_more_experts_for_a_token_than_there_are(model_type, to, tmp_path):
    source = write(tmp_path, "qwen3_moe", {"model_type": model_type, "num_experts_per_tok": 8})
    with pytest.raises(streamq.InputError, match=r"config\.json: num_experts_per_tok is 8.*\(2\)"):
        streamq.plan(source, to=to)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        ("gemma4", {"top_k_experts": 3}, "top_k_experts is 3"),
        ("step3p5", {"moe_top_k": 3}, "is 3, but must be from 1"),
        ("deepseek_v3", {"n_group": 3}, "n_group is 3"),
        ("deepseek_v3", {"topk_group": 2}, "topk_group is 2"),
        ("deepseek_v3", {"topk_group": 0}, "topk_group is 0"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ("llama", {"rope_theta": 0}, "rope_theta is 0"),
        ("llama", {"rope_theta": -1}, "rope_theta is -1"),
        ("llama", {"partial_rotary_factor": 3}, "partial_rotary_factor is 3"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("llama", {"rope_scaling": {"type": "longrope", "short_factor": [1, 1]}}, "short_factor"),
        ("llama", {"rms_norm_eps": "1e-6"}, "rms_norm_eps"),
        ("mixtral", {"sliding_window": -4}, "sliding_window is -4"),
        ("qwen3", {"layer_types": [FULL]}, "layer_types"),
        ("gpt_oss", {"layer_types": [FULL] * 3}, "layer_types"),
    ],
)
@pytest.mark.parametrize("to", ["mlx", "compressed-tensors"])
def test_other_contradictions(family, changes, cause, to, tmp_path):
    with pytest.raises(streamq.InputError, match=rf"config\.json: .*{cause}"):
        streamq.plan(write(tmp_path, family, changes), to=to)


def test_a_drafter_may_borrow_all_its_keys(tmp_path):
    text = config_of("gemma4")
    text["num_kv_shared_layers"] = text["num_hidden_layers"]
    config = {
        "model_type": "gemma4_assistant",
        "text_config": text,
        "vocab_size": text["vocab_size"],
    }
    source = write_checkpoint(tmp_path / "in", config, tensors_of("gemma4"), None)
    assert streamq.plan(source, to="compressed-tensors").output_bytes
    with pytest.raises(streamq.InputError, match="as in a drafter"):
        streamq.plan(source, to="mlx")


def test_plain_safetensors_takes_the_tensors_anyway(tmp_path):
    source = write(tmp_path, "qwen3_moe", {"num_experts_per_tok": 8})
    assert streamq.plan(source, to="safetensors").output_bytes


def test_sound_configs_pass():
    for name, config in (published() | {name: config_of(name) for name in FAMILIES}).items():
        assert refuse_unrunnable(config, name) is None
