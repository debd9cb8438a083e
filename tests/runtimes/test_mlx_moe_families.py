"""deepseek_v3, glm4_moe, gpt_oss, qwen3_5_moe and gemma4 in mlx-lm, against transformers."""

import functools

import numpy as np
import pytest
from decoded_models import text_weights, with_decoded_weights
from moe_checks import check_layout, check_packing, dropped
from oracles import (
    TOKENS,
    decoded_by_mlx,
    load_in_torch,
    mlx_lm,
    mlx_logits,
    mx,
    relative_error,
    torch,
    torch_logits,
)
from support.files import edit_json, load_tensors
from tiny_moe_models import CASES, as_published, saved

import streamq


@pytest.fixture
def save_model(shared_model, tmp_path):
    return functools.partial(saved, tmp_path / "source", shared_model)


ONE_OF_EACH = ["deepseek", "glm", "gpt-oss", "qwen wrapped, fused", "gemma moe wrapped"]


@pytest.mark.parametrize("case", CASES)
def test_layout_and_packing(case, save_model, tmp_path):
    model, source = save_model(case)
    if "fused" in case:
        assert any(name.endswith("gate_up_proj") for name in load_tensors(source))
    check_layout(model, source, tmp_path / "plain")
    assert bool(dropped(tmp_path / "plain")) == (case == "kimi wrapped")  # Not as its maker has it.
    check_packing(model, source, tmp_path / "packed", bits=4)


@pytest.mark.parametrize("case", [*ONE_OF_EACH, "gemma sharing keys"])
def test_our_output_as_a_source(case, save_model, tmp_path):
    model, source = save_model(case)
    plain, packed = tmp_path / "plain", tmp_path / "packed"
    streamq.quantize(source, plain, bits=16)
    check_layout(model, plain, tmp_path / "plain again")
    streamq.quantize(plain, packed, bits=8)
    streamq.quantize(packed, tmp_path / "decoded", bits=16)
    before, after = dict(decoded_by_mlx(packed)), dict(decoded_by_mlx(tmp_path / "decoded"))
    assert before.keys() == after.keys()
    for name, values in before.items():
        torch.testing.assert_close(after[name], values, rtol=2**-8, atol=1e-7)  # Now BF16.
    check_packing(model, packed, tmp_path / "packed again", bits=3, group_size=32)


@pytest.mark.parametrize("case", ["glm", "qwen", "qwen wrapped, fused", "gemma moe wrapped"])
def test_our_output_goes_back_to_transformers(case, save_model, tmp_path):
    model, source = save_model(case)
    streamq.quantize(source, tmp_path / "mlx", bits=16)
    streamq.dequantize(tmp_path / "mlx", tmp_path / "back")
    found = torch_logits(load_in_torch(tmp_path / "back"))
    assert relative_error(found, torch_logits(model)) <= 1e-5


@pytest.mark.parametrize("case", ["deepseek", "gpt-oss oblong"])
def test_rearranged_weights_in_many_pieces(case, save_model, small_pieces, tmp_path):
    model, source = save_model(case)
    check_layout(model, source, tmp_path / "out")


def test_latent_attention_a_token_at_a_time(save_model, tmp_path):
    """mlx-lm multiplies by the two halves of kv_b_proj the other way round when it generates."""
    model, source = save_model("deepseek")
    streamq.quantize(source, tmp_path / "out", bits=4)
    runtime, _ = mlx_lm.load(str(tmp_path / "out"))
    cache = mlx_lm.models.cache.make_prompt_cache(runtime)
    runtime(mx.array(TOKENS[:, :-1]), cache)
    found = np.array(runtime(mx.array(TOKENS[:, -1:]), cache))
    expected = torch_logits(with_decoded_weights(model, tmp_path / "out"))[:, -1:]
    assert relative_error(found, expected) <= 1e-5


def test_shifted_norms_round_as_they_do_in_mlx_lm(save_model, tmp_path):
    """1 + weight is not exact in BF16, and wider norms would widen every activation."""
    model, source = save_model("qwen wrapped, fused", torch.bfloat16)
    edit_json(source / "config.json", as_published)
    streamq.quantize(source, tmp_path / "out", bits=16)
    found = mlx_logits(tmp_path / "out")
    assert relative_error(found, mlx_logits(source)) <= 1e-6
    for name, weight in text_weights(model).items():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weight.copy_((weight + 1).bfloat16().float() - 1)
    assert relative_error(found, torch_logits(model)) <= 1e-4
