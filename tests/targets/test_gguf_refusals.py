"""What GGUF cannot be made from, and embedders, which it can be made from only in part."""

import json
import struct

import pytest
from generate_checkpoint import generate
from support.files import edit_json, edit_tensors
from support.gguf_sources import gguf_ready
from support.plans import plan_of

import streamq
from streamq.errors import InputError


@pytest.fixture
def source(tmp_path):
    return gguf_ready(tmp_path / "source", "qwen3", layers=1, hidden=64, width=32)


def rename(source, new_name):
    def change(tensors):
        for name in list(tensors):
            values = tensors.pop(name)
            if new_name(name):
                tensors[new_name(name)] = values

    edit_tensors(source, change)


def as_embedder(source, pooling, *more):
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    (source / "modules.json").write_text(json.dumps(modules))
    if pooling is not None:
        (source / "1_Pooling").mkdir()
        (source / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return source


@pytest.mark.parametrize(
    ("pooling", "number"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False}, 1),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}, 2),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, 3),
        ({"pooling_mode_lasttoken": True}, 3),
        ({"word_embedding_dimension": 64}, 1),
        ({"pooling_mode": "lasttoken", "include_prompt": False}, 3),
    ],
)
def test_an_embedder_without_a_head_records_its_pooling(pooling, number, source):
    rename(source, lambda name: None if "lm_head" in name else name.removeprefix("model."))
    plan = plan_of(as_embedder(source, pooling, "Normalize"), recipe="Q8_0", strict=True)
    key = b"qwen3.pooling_type" + struct.pack("<II", 4, number)  # A UINT32.
    assert key in plan.files.weights[0].header


@pytest.mark.parametrize(
    ("pooling", "more", "cause"),
    [
        ({"pooling_mode": "max"}, [], r"1_Pooling/config\.json pools by \['max'\]"),
        ({"pooling_mode": ["cls", "mean"]}, [], "exactly one"),
        ({"pooling_mode": "mean", "include_prompt": False}, [], "ignores include_prompt"),
        ({"pooling_mode": "mean"}, ["Dense"], r"modules\.json has a 'Dense' module"),
        (None, [], "'1_Pooling/config.json', which is missing"),
        ([], [], "malformed"),
    ],
)
def test_an_embedder_that_would_give_other_vectors(pooling, more, cause, source):
    with pytest.raises(InputError, match=cause):
        streamq.plan(as_embedder(source, pooling, *more), recipe="Q8_0", strict=True)


def test_a_classifier(source):
    edit_json(source / "config.json", lambda c: c.update(architectures=["XForTokenClassification"]))
    rename(source, lambda name: name.replace("lm_head", "score"))
    with pytest.raises(InputError, match="no classifier or reranker head"):
        streamq.plan(source, to="gguf")


def test_a_known_family_in_an_unknown_wrapper_is_not_blamed(source):
    rename(source, lambda name: name.replace("model.", "model.decoder_model.", 1))
    inner = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(
        json.dumps({"model_type": "mystery_vl", "text_config": inner})
    )
    with pytest.raises(InputError, match="no GGUF layout for model_type 'mystery_vl'"):
        streamq.plan(source, to="gguf")
    with pytest.raises(InputError, match="how model_type 'mystery_vl' holds its qwen3 model"):
        streamq.plan(source, to="mlx")


def test_another_runtime_is_not_blamed(tmp_path):
    source = generate(tmp_path / "source", "llama", headers_only=True)
    edit_json(source / "config.json", lambda config: config.update(model_type="gpt2"))
    with pytest.raises(InputError, match="no GGUF layout for model_type 'gpt2'") as raised:
        streamq.plan(source, to="gguf")
    assert "mlx" not in str(raised.value)


@pytest.mark.parametrize("name", ["tq1_0", "TQ2_0", "Q2_0", "gguf:q1_0"])
def test_a_preset_that_only_llama_cpp_has(name, source):
    with pytest.raises(InputError, match=f"{name.upper().removeprefix('GGUF:')} is not supported"):
        streamq.plan(source, recipe=name)
