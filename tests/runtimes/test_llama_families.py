"""Tiny models, made and saved by transformers, run in llama.cpp."""

import functools
import json
import subprocess

import numpy as np
import pytest
from decoded_models import with_decoded_weights
from llama_oracle import (
    PROMPT,
    error_in_llama_cpp,
    llama_logits,
    needs_llama_cpp,
    types_in,
    with_gguf_weights,
)
from oracles import relative_error, torch
from support.config_spellings import as_version_4
from support.files import edit_json
from test_mlx_moe_sources import as_fp8, as_int4, as_mxfp4, expert_weights
from tiny_gguf_models import FAMILIES, VARIANTS, saved, write_tokenizers

import streamq

pytestmark = needs_llama_cpp

LAYOUT_BOUND = 2e-3
PACKING_BOUND = 4e-2  # llama.cpp also quantizes activations.
# That noise can tip a token to another expert, which alone moves its logits by 30%. With no
# choice left, what remains is the packing, and every expert's counts.
EVERY_EXPERT = {"num_experts_per_tok": 12, "top_k_experts": 12, "topk_group": 3}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return write_tokenizers(tmp_path_factory.mktemp("tokenizers"))


@pytest.fixture
def save_model(tokenizers, tmp_path):
    return functools.partial(saved, tmp_path / "source", tokenizers)


def check_layout(model, source):
    file = source.with_name("plain.gguf")
    result = streamq.quantize(source, file, recipe="F32")
    assert not [warning for warning in result.warnings if "ignores" in warning]
    assert error_in_llama_cpp(file, model) <= LAYOUT_BOUND


def check_packing(model, source, recipe):
    """Leaves the decoded weights in `model`, and returns each tensor's type."""
    file = source.with_name(f"{recipe}.gguf")
    assert streamq.quantize(source, file, recipe=recipe).quantized_share > 0.9
    assert error_in_llama_cpp(file, with_gguf_weights(model, file)) <= PACKING_BOUND
    return types_in(file)


def round_as_decoded(model):
    for tensor in model.parameters():
        tensor.data.copy_(tensor.bfloat16())


@pytest.mark.parametrize("case", FAMILIES)
def test_packing(case, save_model):
    model, source = save_model(case, torch.bfloat16, **EVERY_EXPERT)
    assert "Q4_K" in check_packing(model, source, "Q4_K_M").values()


@pytest.mark.parametrize("case", FAMILIES | VARIANTS)
def test_layout(case, save_model):
    check_layout(*save_model(case))


@pytest.mark.parametrize("case", ["llama", "qwen3_moe square, fused"])
def test_a_config_saved_by_version_4(case, save_model):
    model, source = save_model(case)
    edit_json(source / "config.json", as_version_4)
    check_layout(model, source)


@pytest.mark.parametrize("case", ["llama", "granitemoe square, biases", "gemma4"])
def test_many_small_pieces(case, save_model, small_pieces):
    model, source = save_model(case, torch.bfloat16, **EVERY_EXPERT)
    check_layout(model, source)
    check_packing(model, source, "Q8_0")


def test_mxfp4_experts_are_repacked_without_loss(save_model, small_pieces):
    model, source = save_model("gpt-oss", torch.bfloat16, **EVERY_EXPERT)
    as_mxfp4(model, source)
    exact = expert_weights(model)
    check_layout(model, source)
    types = check_packing(model, source, "MXFP4_MOE")
    assert {types[name] for name in types if name.endswith("_exps.weight")} == {"MXFP4"}
    torch.testing.assert_close(expert_weights(model), exact, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "requantize"),
    [("deepseek", as_fp8), ("llama", as_fp8), ("kimi wrapped", as_int4)],
)
def test_quantized_sources(case, requantize, save_model, small_pieces):
    model, source = save_model(case, torch.bfloat16)
    requantize(model, source)
    round_as_decoded(model)
    check_layout(model, source)


@pytest.mark.parametrize("case", ["llama", "deepseek", "gemma4", "gpt-oss"])
def test_mlx_folders(case, save_model, small_pieces, tmp_path):
    model, source = save_model(case, torch.bfloat16)
    streamq.quantize(source, tmp_path / "mlx", bits=4)
    round_as_decoded(with_decoded_weights(model, tmp_path / "mlx"))
    check_layout(model, tmp_path / "mlx")


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_an_embedder_gives_one_vector_for_a_text(mode, save_model):
    model, source = save_model("qwen3")
    modules = [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]
    (source / "modules.json").write_text(json.dumps(modules))
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": mode}))
    streamq.quantize(source, file := source.with_name("m.gguf"), recipe="F32")
    # llama-embedding only logs its vectors, and may exit before the log is written.
    command = ["llama-debug", "-m", file, "-p", PROMPT, "-c", "256", "-t", "1", "--embedding"]
    command += ["--embd-normalize", "-1", "--save-logits", "--logits-output-dir", file.parent]
    subprocess.run(command, capture_output=True, check=True)
    found = np.fromfile(file.with_name("llamacpp-m-embeddings.bin"), np.float32)[None]
    with torch.no_grad():
        states = model.model(torch.tensor(llama_logits(file)[0])).last_hidden_state.numpy()
    expected = states[:, -1] if mode == "lasttoken" else states.mean(axis=1)
    assert np.shape(found) == expected.shape
    assert relative_error(np.array(found), expected) < 5e-3
