"""Tiny models, made and saved by transformers, run in mlx-lm."""

import json
import shutil

import pytest
from generate_checkpoint import FAMILIES, generate
from oracles import (
    jang_logits,
    load_in_torch,
    mlx_logits,
    put_decoded_weights,
    relative_error,
    torch,
    torch_logits,
    transformers,
)
from support.config_spellings import as_version_4, nested
from support.files import edit_json, edit_tensors, load_tensors, manifest_of

import streamq

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 777.0},
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 4.0}
QWEN_MOE = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
GRANITE = {
    "num_local_experts": 12,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
CASES = {
    "llama": ("llama", {}),
    "llama tied, with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama 3 rope": ("llama", {"rope_parameters": LLAMA3, "head_dim": 64}),
    "llama, rows that fall back": ("llama", {"intermediate_size": 96}),
    "llama, rows that stay unquantized": ("llama", {"intermediate_size": 100}),
    "qwen2": ("qwen2", {}),
    "qwen2 yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 64, "tie_word_embeddings": True}),
    "qwen3_moe 256 experts": ("qwen3_moe", QWEN_MOE | {"num_experts": 256, "norm_topk_prob": True}),
    "qwen3_moe square, fused": ("qwen3_moe", QWEN_MOE | {"moe_intermediate_size": 128}),
    "qwen3_moe with a dense layer": ("qwen3_moe", QWEN_MOE | {"mlp_only_layers": [0]}),
    "qwen3_moe every second layer": ("qwen3_moe", QWEN_MOE | {"decoder_sparse_step": 2}),
    "mixtral square": ("mixtral", {"num_local_experts": 12, "intermediate_size": 128}),
    "mixtral fused": ("mixtral", {"num_local_experts": 12}),
    "granitemoe": ("granitemoe", GRANITE | {"tie_word_embeddings": True}),
    "granitemoe square, fused": ("granitemoe", GRANITE | {"intermediate_size": 128}),
}


@pytest.fixture
def saved(shared_model, tmp_path):
    def save(case, dtype=torch.float32):
        family, changes = CASES[case]
        torch.manual_seed(0)
        settings = json.loads(json.dumps(SIZES | changes))
        config = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            parameter.data.normal_(*((1, 0.3) if "norm" in name else (0, 0.1)))
        folder = tmp_path / "source"
        original = "fused" not in case
        model.to(dtype).save_pretrained(folder, save_original_format=original, max_shard_size="2MB")
        for file in shared_model.glob("tokenizer*"):
            shutil.copy(file, folder)
        return folder

    return save


def check_layout(source, output, expected):
    streamq.quantize(source, output, bits=16)
    assert relative_error(mlx_logits(output), expected) <= 1e-4


def check_packing(source, output, **options):
    result = streamq.quantize(source, output, shard_size="200KB", **options)
    assert result.quantized_share > 0.7
    expected = torch_logits(put_decoded_weights(load_in_torch(source), output))
    assert relative_error(mlx_logits(output), expected) <= 1e-5


@pytest.mark.parametrize("case", CASES)
def test_layout_and_packing(case, saved, tmp_path):
    source = saved(case)
    if "fused" in case:
        assert any(name.endswith("gate_up_proj") for name in load_tensors(source))
    check_layout(source, tmp_path / "plain", torch_logits(load_in_torch(source)))
    check_packing(source, tmp_path / "packed")


@pytest.mark.parametrize(
    ("bits", "group_size", "dtype"),
    [
        (2, 32, "bfloat16"),
        (3, 128, "float16"),
        (5, 64, "bfloat16"),
        (6, 32, "float16"),
        (8, 128, "bfloat16"),
    ],
)
def test_other_widths_and_dtypes(bits, group_size, dtype, saved, tmp_path):
    source = saved("mixtral square", getattr(torch, dtype))
    check_packing(source, tmp_path / "out", bits=bits, group_size=group_size)


@pytest.mark.parametrize("family", FAMILIES)
def test_generated_checkpoints_are_real_models(family, tmp_path):
    source = generate(tmp_path / "source", family, experts=12)
    check_layout(source, tmp_path / "out", torch_logits(load_in_torch(source)))


def without_defaults(config):
    usual = transformers.AutoConfig.for_model(config["model_type"]).to_dict()
    for key in [key for key in config if key != "model_type" and usual.get(key) == config[key]]:
        del config[key]


@pytest.mark.parametrize(
    ("case", "respell"),
    [
        ("llama 3 rope", as_version_4),
        ("qwen2 yarn", nested),
        ("qwen3", without_defaults),
        ("qwen3_moe square, fused", as_version_4),
        ("mixtral square", nested),
        ("granitemoe", without_defaults),
    ],
)
def test_jang_s_loader_and_the_way_back_to_transformers(case, respell, saved, tmp_path):
    source, output = saved(case), tmp_path / "out"
    model = load_in_torch(source)
    edit_json(source / "config.json", respell)
    streamq.quantize(source, output, to="jang", method="rtn")
    assert (
        relative_error(jang_logits(output), torch_logits(put_decoded_weights(model, output)))
        <= 1e-5
    )
    for name, tensor in model.named_parameters():
        if tensor.ndim > 1 and not name.endswith((".gate.weight", ".router.weight")):
            tensor.data.copy_(tensor.bfloat16())  # What was quantized is decoded to BF16.
    streamq.dequantize(output, tmp_path / "back")
    found = torch_logits(load_in_torch(tmp_path / "back"))
    assert relative_error(found, torch_logits(model)) <= 1e-5


@pytest.mark.parametrize("respell", [as_version_4, nested, without_defaults])
@pytest.mark.parametrize("case", ["llama 3 rope", "qwen3_moe with a dense layer", "granitemoe"])
def test_every_spelling_of_the_config(case, respell, saved, tmp_path):
    source = saved(case)
    expected = torch_logits(load_in_torch(source))
    edit_json(source / "config.json", respell)
    check_layout(source, tmp_path / "out", expected)


def test_a_vision_tower_is_dropped_with_its_config(saved, tmp_path):
    def wrap(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors["vision_tower.patch.weight"] = tensors["language_model.lm_head.weight"]

    source, output = saved("llama"), tmp_path / "out"
    expected = torch_logits(load_in_torch(source))
    edit_json(source / "config.json", nested)
    edit_tensors(source, wrap)
    check_layout(source, output, expected)
    dropped = [t["name"] for t in manifest_of(output)["tensors"] if t["status"] == "dropped"]
    assert dropped == ["vision_tower.patch.weight"]
    assert "vision_config" not in json.loads((output / "config.json").read_text())
