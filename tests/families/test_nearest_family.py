"""What `plan` offers for a model type that has no family."""

import pytest
from generate_checkpoint import generate
from support.commands import run
from support.files import edit_json, edit_tensors, raw_tensors

import streamq

pytestmark = pytest.mark.quick

GATE = "model.layers.1.self_attn.gate_proj.weight"


@pytest.fixture
def newcomer(model):
    """Qwen3-MoE with a gate in one layer's attention, and no norms over the keys."""

    def change(tensors):
        tensors[GATE] = tensors["model.layers.1.self_attn.q_proj.weight"]
        for name in [name for name in tensors if "k_norm" in name]:
            del tensors[name]

    edit_tensors(model, change)
    edit_json(model / "config.json", lambda c: c.update(model_type="qwen9", gate_every=2))
    return model


def test_the_plan_names_the_family_and_the_differences(newcomer):
    [note] = [note for note in streamq.plan(newcomer).notes if "nearest" in note]
    assert note.startswith("The nearest family is qwen3_moe. ")
    assert "Further tensors: model.layers.{layer}.self_attn.gate_proj.weight." in note
    assert "Absent tensors: model.layers.{layer}.self_attn.k_norm.weight." in note
    assert "does not read: gate_every" in note


def test_the_file_converts_the_model(newcomer, tmp_path):
    (file := tmp_path / "family.toml").write_text(streamq.plan(newcomer).family_file)
    assert streamq.plan(newcomer, family=file).family_file is None
    streamq.quantize(newcomer, tmp_path / "out", family=file)
    assert GATE.replace("weight", "scales") in raw_tensors(tmp_path / "out")


def test_the_command_prints_it(newcomer):
    assert streamq.plan(newcomer).family_file in run("plan", newcomer).stdout


def test_a_refusal_has_it_too(newcomer):
    with pytest.raises(streamq.InputError) as raised:
        streamq.plan(newcomer, to="gguf")
    assert streamq.plan(newcomer).family_file.rstrip() in str(raised.value)


def test_a_known_family_needs_none(tmp_path):
    assert streamq.plan(generate(tmp_path / "source", "llama")).family_file is None
