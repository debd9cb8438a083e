"""The folders that a sentence-transformers model names in its modules.json."""

import json

import pytest
from support.files import contents
from support.interrupting import interrupt

import streamq
from streamq.planning import updates

pytestmark = pytest.mark.quick

POOLING = "1_Pooling/config.json"


def name_modules(source, *paths):
    modules = [{"path": path, "type": f"x.{path.partition('_')[2]}"} for path in ("", *paths)]
    (source / "modules.json").write_text(json.dumps(modules))


def write(source, name, text="{}"):
    (source / name).parent.mkdir(exist_ok=True)
    (source / name).write_text(text)


@pytest.fixture
def embedder(model):
    name_modules(model, "1_Pooling", "2_Normalize")
    write(model, POOLING, '{"pooling_mode_lasttoken": true}')
    write(model, "onnx/config.json")
    return model


def gaps(result):
    return [warning for warning in result.warnings if "will not load the output" in warning]


@pytest.mark.parametrize("to", ["mlx", "compressed-tensors", "bf16"])
def test_named_folders_are_carried(to, embedder, tmp_path):
    result = streamq.quantize(embedder, output := tmp_path / "out", to=to)
    assert (output / POOLING).read_bytes() == (embedder / POOLING).read_bytes()
    assert not (output / "onnx").exists()
    assert not gaps(result)
    assert streamq.verify(output, source=embedder).ok
    assert streamq.quantize(embedder, output, to=to).already_finished


@pytest.mark.parametrize(
    ("path", "file", "cause"),
    [
        ("3_Dense", None, "3_Dense is missing or empty"),
        ("3_Dense", "3_Dense/pytorch_model.bin", "is a pickle"),
        ("../elsewhere", "../elsewhere/config.json", "not a folder directly in the model's own"),
    ],
)
def test_what_cannot_be_carried_is_named(path, file, cause, embedder):
    name_modules(embedder, "1_Pooling", path)
    if file:
        write(embedder, file)
    plan = streamq.plan(embedder)
    assert [cause in gap for gap in gaps(plan)] == [True]
    assert file not in plan.files
    with pytest.raises(streamq.InputError, match="--strict refuses"):
        streamq.plan(embedder, strict=True)


def test_the_plan_says_how_to_load_packed_weights(embedder):
    assert any("dequantize=True" in w for w in streamq.plan(embedder, recipe="W8A16").warnings)


def test_an_older_job_goes_on_without_them(embedder, monkeypatch, small_pieces, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    with monkeypatch.context() as patch:
        patch.setattr(updates, "offered", lambda *_: ())
        streamq.quantize(embedder, whole, method="rtn")
        done = interrupt(embedder, broken, method="rtn")
    resumed = streamq.quantize(embedder, broken, method="rtn")
    assert (resumed.pieces_resumed, contents(broken)) == (done, contents(whole))
    assert POOLING in gaps(resumed)[0]
