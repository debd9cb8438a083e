"""A config means what transformers takes it for, in streamq's reading and in each runtime."""

import json
import random

import numpy as np
import pytest
import write_model_types
from llama_oracle import error_in_llama_cpp, needs_llama_cpp
from oracles import load_in_torch, mlx_logits, relative_error, torch, torch_logits, transformers
from spelled_models import (
    LONG_PROMPT,
    SIZES,
    random_rope,
    random_window,
    read_by_transformers,
    spelled_model,
    write_config,
)
from support.files import edit_json, edit_tensors
from support.tokenizer_files import write_byte_bpe
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import streamq
from streamq.families.model_types import TABLE, config_in, model_types
from streamq.families.registry import family_of
from streamq.families.runnable import refuse_unrunnable
from streamq.models.attention import layer_kinds
from streamq.models.config import SLIDING
from streamq.models.family import Family
from streamq.models.rope import ORIGINAL, rope_of

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
TYPES = {
    "llama": {},
    "mistral": {"head_dim": 32},
    "mixtral": EXPERTS | {"num_local_experts": 2, "head_dim": 32},
    "phi3": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": EXPERTS | {"num_experts": 2},
}
YARN = {"rope_type": "yarn", "factor": 32.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_byte_bpe(folder, vocab_size=SIZES["vocab_size"])
    return folder


def config_of(model_type, **changes):
    return SIZES | TYPES[model_type] | {"model_type": model_type} | changes


def spellings(model_type, count, folder):
    """Seeded configs that transformers accepts, each with its reading there."""
    chance, found = random.Random(model_type), 0
    for _ in range(30 * count):
        config = config_of(model_type, **random_rope(chance, 16), **random_window(chance))
        write_config(folder, config)
        try:
            theirs = read_by_transformers(folder)
        except Exception:  # Its validators raise many kinds.
            continue
        # It reads this, but cannot build the mask.
        if SLIDING in (getattr(theirs, "layer_types", None) or ()) and not window_in(theirs):
            continue
        yield config, theirs
        if (found := found + 1) == count:
            return
    pytest.fail(f"transformers accepts only {found} spellings")


def window_in(config):
    return getattr(config, "sliding_window", None)


@pytest.mark.parametrize("model_type", TYPES)
def test_a_rope_is_read_as_in_transformers(model_type, tmp_path):
    for config, theirs in spellings(model_type, 60, tmp_path):
        with torch.device("meta"):
            rotary = type(transformers.AutoModel.from_config(theirs).rotary_emb)
        expected = rotary(theirs)
        rope = rope_of(config_in(config, "", family_of(model_type) or Family("", {})), 0)
        found = rope.theta ** -(np.arange(0, rope.channels, 2) / rope.channels) / rope.divisors()
        np.testing.assert_allclose(found, expected.inv_freq, rtol=1e-4, err_msg=str(config))
        assert rope.magnitude == pytest.approx(expected.attention_scaling), config


@pytest.mark.parametrize("model_type", TYPES)
def test_windows_are_read_as_in_transformers(model_type, tmp_path):
    """A layer slides if its last token does not attend to the first."""
    for config, theirs in spellings(model_type, 12, tmp_path):
        model = transformers.AutoModel.from_config(theirs, attn_implementation="eager")
        with torch.no_grad():
            output = model(torch.tensor(LONG_PROMPT), output_attentions=True, use_cache=False)
        ours = config_in(config, "", family_of(model_type) or Family("", {}))
        is_short = (ours.values.get("sliding_window") or 0) < LONG_PROMPT.size
        found = [kind == SLIDING and is_short for kind in layer_kinds(ours)]
        assert found == [not each[0, 0, -1, 0] for each in output.attentions], config


def error_in_mlx(folder, model):
    return relative_error(mlx_logits(folder, LONG_PROMPT), torch_logits(model, LONG_PROMPT))


def departures(result):
    return [warning for warning in result.warnings if " ignores " in warning]


@pytest.mark.slow_except("llama", "mistral")
@pytest.mark.parametrize("model_type", TYPES)
def test_mlx_lm_computes_the_same_or_the_plan_says_not(model_type, tokenizer, tmp_path):
    source, output, compared = tmp_path / "source", tmp_path / "out", 0
    for config, _ in spellings(model_type, 16, source):
        model = spelled_model(source, config, tokenizer)
        result = streamq.quantize(source, output, bits=16, restart=True)
        error = error_in_mlx(output, model)
        assert departures(result) or error < 1e-3, config
        compared += not departures(result)
        # What was added for mlx-lm changes nothing on the way back.
        if "experts" not in str(config):
            again = torch_logits(load_in_torch(output), LONG_PROMPT)
            assert relative_error(again, torch_logits(model, LONG_PROMPT)) < 1e-4, config
    assert compared


@needs_llama_cpp
@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("model_type", [name for name in TYPES if family_of(name)])
def test_llama_cpp_computes_the_same_or_the_plan_says_not(model_type, tokenizer, tmp_path):
    source, output, compared = tmp_path / "source", tmp_path / "out.gguf", 0
    for config, _ in spellings(model_type, 12, source):
        model = spelled_model(source, config, tokenizer)
        try:
            result = streamq.quantize(source, output, recipe="F32", restart=True)
        except streamq.InputError as error:
            assert "rope scaling of type" in str(error) or "YaRN factor" in str(error)
            continue
        if not departures(result):
            assert error_in_llama_cpp(output, model) < 5e-3, config
            compared += 1
    assert compared


@needs_llama_cpp
@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN, ORIGINAL: 128},
        {"rope_scaling": YARN | {ORIGINAL: 128, "attention_factor": 1.0}},
        {"rope_scaling": YARN | {ORIGINAL: 2048, "beta_fast": 4}, ORIGINAL: 128},
    ],
)
def test_yarn_in_both_runtimes(changes, tokenizer, tmp_path):
    model = spelled_model(tmp_path / "source", config_of("llama", **changes), tokenizer)
    streamq.quantize(tmp_path / "source", tmp_path / "out", bits=16, strict=True)
    assert error_in_mlx(tmp_path / "out", model) < 1e-3
    streamq.quantize(tmp_path / "source", tmp_path / "out.gguf", recipe="F32", strict=True)
    assert error_in_llama_cpp(tmp_path / "out.gguf", model) < 5e-3


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        (config_of("phi3", rope_scaling=LONGROPE, **{ORIGINAL: 128}), "LongRoPE's short_factor"),
        (config_of("mistral", sliding_window=16), "sliding_window = 16"),
        (config_of("llama", rope_scaling=YARN | {ORIGINAL: 128, "truncate": False}), "truncate"),
    ],
)
def test_what_mlx_lm_ignores_is_named(config, setting, tokenizer, tmp_path):
    model = spelled_model(tmp_path / "source", config, tokenizer)
    [warning] = departures(streamq.quantize(tmp_path / "source", tmp_path / "out", bits=16))
    assert setting in warning
    assert error_in_mlx(tmp_path / "out", model) > 0.01  # Or the warning is out of date.
    with pytest.raises(streamq.InputError, match=f"(?s)--strict.*{setting}"):
        streamq.plan(tmp_path / "source", strict=True)


@pytest.mark.slow_except("4B")
@pytest.mark.parametrize(
    "heads",
    [{}, {"head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}],
    ids=["4B", "27B"],
)
def test_a_short_config_means_the_defaults_of_transformers(heads, tokenizer, tmp_path):
    """Gemma 3's published configs have these keys."""
    text = heads | {
        "model_type": "gemma3_text",
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 6,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 16,
    }
    source = tmp_path / "source"
    model = spelled_model(source, text, tokenizer)
    write_config(source, {"model_type": "gemma3", "text_config": text, "vision_config": {}})
    edit_tensors(
        source, lambda all: all.update({f"language_model.{n}": all.pop(n) for n in list(all)})
    )
    assert not departures(streamq.quantize(source, tmp_path / "out", bits=16))
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == 262_208
    assert error_in_mlx(tmp_path / "out", model) < 1e-3
    edit_json(source / "config.json", lambda config: config["text_config"].update(vocab_size=99))
    with pytest.raises(streamq.InputError, match=r"is \[262208, 32\], not \[99, 32\]"):
        streamq.plan(source)


@pytest.mark.slow
def test_no_default_config_of_transformers_is_refused():
    checked = 0
    for name in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118
        if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or name in model_types():
            try:
                config = transformers.AutoConfig.for_model(name)
            except Exception:  # Some have no defaults.
                continue
            try:
                refuse_unrunnable(json.loads(config.to_json_string(use_diff=False)), name)
            except streamq.InputError:  # Right only if its defaults make no model.
                with torch.device("meta"), pytest.raises(TypeError, match="NoneType"):
                    transformers.AutoModel.from_config(config)
            checked += 1
    assert checked > 100


@pytest.mark.slow
def test_the_table_of_model_types_is_current():
    assert TABLE.read_text() == write_model_types.text(), "run scripts/write_model_types.py"
