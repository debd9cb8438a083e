"""The newer families in each runtime, in the estimate, and in `eval`."""

from dataclasses import replace

import numpy as np
import pytest
from catalogue import runtimes
from catalogue.checking import MISPLACED
from large_families import CASES, made, saved
from llama_oracle import error_in_llama_cpp, needs_llama_cpp
from oracles import mlx_logits, relative_error, torch, torch_logits
from streamed import some_tokens, streamed_logits
from support.current_llama_cpp import needs_current_llama_cpp
from support.estimates import estimated, recognized
from support.files import contents, edit_tensors
from support.interrupting import interrupt
from support.plans import plan_of
from support.tokenizer_files import TEXTS
from support.vllm_verdicts import value_errors, vllm_verdicts
from test_estimated_importance import check as check_estimate
from tiny_gguf_models import write_tokenizers

import streamq
from streamq.api.quality import calibrate, evaluate
from streamq.models.roles import Role, module_role
from streamq.planning import updates

SMALL = {"tokens": 256, "context": 64}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return write_tokenizers(tmp_path_factory.mktemp("tokenizers"))


@pytest.fixture(scope="module", params=CASES)
def case(request, tokenizers, tmp_path_factory):
    return saved(tmp_path_factory.mktemp(request.param) / "source", tokenizers, request.param)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (file := tmp_path_factory.mktemp("text") / "text.txt").write_text(8 * TEXTS["prose"])
    return file


def test_in_mlx_lm(case, tmp_path):
    model, source = case
    result = streamq.quantize(source, tmp_path / "out", bits=16)
    assert not any("generic" in warning for warning in result.warnings)
    assert relative_error(mlx_logits(tmp_path / "out"), torch_logits(model)) < 2e-4


@needs_current_llama_cpp
def test_in_llama_cpp(case, tmp_path):
    model, source = case
    streamq.quantize(source, tmp_path / "m.gguf", recipe="F32")
    assert error_in_llama_cpp(tmp_path / "m.gguf", model) < 2e-3


@needs_llama_cpp
def test_reordered_heads_in_any_llama_cpp(tokenizers, tmp_path):
    model, source = saved(tmp_path / "source", tokenizers, "qwen3_5")
    streamq.quantize(source, tmp_path / "m.gguf", recipe="F32")
    assert error_in_llama_cpp(tmp_path / "m.gguf", model) < 2e-3
    streamq.quantize(source, tmp_path / "mixed.gguf", bpw=6)
    assert streamq.verify(tmp_path / "mixed.gguf", source=source).ok


def test_the_estimate_is_a_forward_pass(case):
    check_estimate(*case)


# transformers cannot run these a layer at a time.
UNRUN = ["glm5_next", "glm_moe_dsa", "llama4", "minimax_m3", "qwen4_exp"]
run_by_layer = pytest.mark.parametrize("case", sorted({*CASES} - {*UNRUN}), indirect=True)


@pytest.mark.parametrize("case", UNRUN, indirect=True)
def test_eval_and_calibrate_refuse_the_others(case, text, tmp_path):
    _, source = case
    streamq.quantize(source, tmp_path / "m.gguf", recipe="F32")
    with pytest.raises(
        streamq.InputError, match=r"cannot be run by transformers|cannot read it back"
    ):
        evaluate(source, [tmp_path / "m.gguf"], text=text, **SMALL)
    with pytest.raises(streamq.InputError, match="cannot be run by transformers"):
        calibrate(source, tmp_path / "imatrix.gguf", text=text, **SMALL)


@pytest.mark.parametrize("case", ["glm5_next", "qwen4_exp"], indirect=True)
def test_a_mix_loads_where_mlx_joins_or_renames_modules(case, tmp_path):
    model, source = case
    joined = ["*.?_proj", "*_a_proj*", "*.gate_proj", "*.up_proj"]
    rules = [f"{own}=6" for own in (joined if "glm" in str(source) else ["*.ngram_embedding.*"])]
    streamq.quantize(source, tmp_path / "out", bits=8, group_size=32, rule=rules)
    errors = np.linalg.norm(mlx_logits(tmp_path / "out") - (exact := torch_logits(model)), axis=-1)
    assert np.median(errors / np.linalg.norm(exact, axis=-1)) < 0.2
    assert streamq.verify(tmp_path / "out", source=source).ok


@pytest.mark.parametrize("case", ["glm5_next"], indirect=True)
def test_modules_that_mlx_joins_need_one_codec(case):
    with pytest.raises(streamq.InputError, match=r"joins .*qkv_proj into one tensor"):
        streamq.plan(case[1], rule=["*.k_proj=8"])


@run_by_layer
def test_the_streamed_pass(case):
    model, source = case
    tokens = some_tokens()
    assert relative_error(streamed_logits(source, tokens), torch_logits(model, tokens)) < 1e-5


@run_by_layer
def test_eval_reads_unquantized_outputs_back(case, text, tmp_path):
    _, source = case
    outputs = [tmp_path / "m.gguf", tmp_path / "mlx"]
    streamq.quantize(source, outputs[0], recipe="F32")
    streamq.quantize(source, outputs[1], bits=16)
    found = evaluate(source, outputs, text=text, **SMALL).outputs
    assert all(each.scores.kl_divergence < 1e-6 for each in found)


def with_uneven_channels(model):
    """As in a trained model, a few channels are far larger than the rest."""
    random = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if "norm" in name and tensor.shape == (256,):
            gains = torch.randn(256, generator=random).mul(1.2).exp()
            tensor.copy_(gains / gains.square().mean().sqrt())
    return model


@pytest.mark.slow_except("qwen3_5_moe")
@pytest.mark.parametrize("family", CASES)
def test_the_default_loses_less_than_plain_rounding(family, tokenizers, text, tmp_path):
    model = with_uneven_channels(made(family, hidden_size=256))
    _, source = saved(tmp_path / "source", tokenizers, family, model)
    tokens = np.random.default_rng(0).integers(512, size=(16, 64))
    expected, losses = torch.tensor(torch_logits(model, tokens)).log_softmax(-1), {}
    for method in (None, "rtn"):
        output = tmp_path / str(method)
        result = streamq.quantize(source, output, bits=4, method=method)
        found = torch.tensor(mlx_logits(output, tokens)).log_softmax(-1)
        losses[result.method] = (expected.exp() * (expected - found)).sum(-1).mean()
    assert losses["search"] < losses["rtn"]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_so_it_does_where_a_gguf_reorders_the_heads(family, tokenizers, text, tmp_path):
    model = with_uneven_channels(made(family, hidden_size=256))
    _, source = saved(tmp_path / "source", tokenizers, family, model)
    outputs = [tmp_path / "default.gguf", tmp_path / "rtn.gguf"]
    streamq.quantize(source, outputs[0], recipe="Q4_0")
    streamq.quantize(source, outputs[1], recipe="Q4_0", method="rtn")
    default, plain = evaluate(source, outputs, text=text, **SMALL).outputs
    assert default.scores.kl_divergence < plain.scores.kl_divergence


def test_a_calibrated_imatrix_guides_every_matrix_of_a_gguf(tokenizers, text, tmp_path):
    _, source = saved(tmp_path / "source", tokenizers, "qwen3_5")
    calibrate(source, tmp_path / "imatrix.gguf", text=text, **SMALL)
    plan = streamq.plan(source, recipe="Q4_0", imatrix=tmp_path / "imatrix.gguf")
    assert not any("no entry" in warning for warning in plan.warnings)


def test_importance_follows_reordered_columns(tokenizers, tmp_path):
    """Only the value heads of the second key head carry anything."""
    model = made("qwen3_5")
    model.state_dict()["model.layers.0.linear_attn.in_proj_z.weight"][:96] = 0
    _, source = saved(tmp_path / "source", tokenizers, "qwen3_5", model)
    plan = plan_of(source, recipe="Q4_0")
    [weight] = next(d.tensor for d in plan.decisions if "ssm_out" in d.tensor.name).weights
    importance = replace(plan.rounding.importance, tables=estimated(recognized(source)))
    by_head = importance.row(weight, 0)().reshape(6, 32).mean(axis=1)
    assert (by_head > 1e-3 * by_head.max()).tolist() == [False, True] * 3


def test_an_older_job_goes_on_by_generic_rules(tokenizers, monkeypatch, small_pieces, tmp_path):
    _, source = saved(tmp_path / "source", tokenizers, "deepseek_v32")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    with monkeypatch.context() as patch:
        patch.setattr(updates, "offered", lambda *_: ())
        assert streamq.quantize(source, whole).method == "rtn"
        done = interrupt(source, broken)
    assert streamq.quantize(source, broken).pieces_resumed == done
    assert contents(broken) == contents(whole)
    assert streamq.verify(whole, source=source).ok
    # Those rules keep kv_b_proj whole, and their folder is still a source.
    assert any("generic rules" in warning for warning in streamq.plan(whole, bits=3).warnings)


def test_an_estimate_that_vanishes_is_not_used_in_silence(tokenizers, tmp_path):
    _, source = saved(tmp_path / "source", tokenizers, "mistral")
    name = "model.layers.1.input_layernorm.weight"
    edit_tensors(source, lambda tensors: tensors.update({name: np.zeros_like(tensors[name])}))
    [warning] = streamq.quantize(source, tmp_path / "out").warnings
    assert "overflowed or vanished for 4 tensor(s), such as blk.1." in warning


@pytest.mark.parametrize("case", ["glm5_next", "minimax_m3", "qwen4_exp"], indirect=True)
def test_the_warning_that_transformers_cannot_join_is_deserved(case, tmp_path):
    result = streamq.quantize(case[1], tmp_path / "out", to="compressed-tensors", group_size=32)
    assert any("cannot load a quantized" in warning for warning in result.warnings)
    with pytest.raises(RuntimeError, match="above report"):
        runtimes.transformers_logits(tmp_path / "out", np.array(some_tokens()))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm5_next", "qwen4_exp"])
def test_in_vllm(family, tokenizers, tmp_path):
    model = made(family, hidden_size=256)
    _, source = saved(tmp_path / "source", tokenizers, family, model, torch.bfloat16)
    streamq.quantize(source, tmp_path / "out", to="compressed-tensors", group_size=32)
    plain, output = vllm_verdicts([source, tmp_path / "out"], "--sketches")
    assert output["loads"], output
    assert max(value_errors(output, plain).values()) < MISPLACED


def test_a_table_in_shards_is_no_linear_layer():
    assert (
        module_role("model.layers.1.ple.ngram_embedding.shard_7.weight", (9, 32)) is Role.EMBEDDING
    )
