"""transformers lacks Kimi-K3, so mlx-lm, which loads the maker's checkpoint, stands in for it."""

import numpy as np
import pytest
from catalogue import runtimes
from catalogue.stand_ins import published, write_stand_in
from mlx import nn
from oracles import mx, relative_error
from streamed import some_tokens, streamed_logits
from support.current_llama_cpp import needs_current_llama_cpp
from support.estimates import recognized
from support.files import edit_tensors
from test_estimated_importance import check_against

import streamq
from streamq.families.arithmetic.layer import probe_tokens

pytestmark = pytest.mark.skipif(not published(), reason="STREAMQ_TEST_PUBLISHED names no folder")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    config = published()["Kimi-K3"]
    config["text_config"]["attn_res_block_size"] = 3
    return write_stand_in(tmp_path_factory.mktemp("kimi"), "Kimi-K3", config, plain=True)


def test_in_mlx_lm(source, tmp_path):
    streamq.quantize(source, tmp_path / "out", bits=16)
    tokens = runtimes.tokens_of(source)
    found = runtimes.mlx_lm_logits(tmp_path / "out", tokens)
    assert relative_error(found, runtimes.reference_logits(source, tokens)) < 1e-5


@needs_current_llama_cpp
def test_in_llama_cpp(source, tmp_path):
    streamq.quantize(source, tmp_path / "m.gguf", recipe="F32")
    tokens = runtimes.tokens_of(source)
    found = runtimes.llama_cpp_logits(tmp_path / "m.gguf", tokens)
    assert relative_error(found, runtimes.reference_logits(source, tokens)) < 2e-3


def test_the_estimate_is_a_forward_pass(source, monkeypatch):
    seen, multiply = {}, nn.Linear.__call__

    def noting(module, inputs):
        seen[np.array(module.weight).tobytes()] = np.array(inputs)
        return multiply(module, inputs)

    monkeypatch.setattr(nn.Linear, "__call__", noting)
    tokens = probe_tokens(recognized(source).config.count("vocab_size"), 0)
    runtimes.reference_logits(source, mx.array([tokens]))
    check_against(seen, recognized(source))


def test_both_factors_of_a_folded_tensor_are_accounted_for(tmp_path):
    source, output = write_stand_in(tmp_path / "source", "Kimi-K3", plain=True), tmp_path / "m.gguf"
    streamq.quantize(source, output, recipe="Q8_0", method="rtn")
    assert streamq.verify(output, source=source).ok
    name = "language_model.model.layers.1.mlp_res_norm.weight"
    edit_tensors(source, lambda all_: name in all_ and all_.update({name: all_[name][::-1].copy()}))
    with pytest.raises(streamq.InputError, match=name):
        streamq.quantize(source, output, recipe="Q8_0", method="rtn")


def test_the_streamed_pass_refuses_it(source):
    with pytest.raises(streamq.InputError, match="transformers"):
        streamed_logits(source, some_tokens())
