"""Nemotron's JANG folders as sources."""

import json

import pytest
from recipe_families import tiny
from support.files import edit_tensors, raw_tensors

import streamq


@pytest.fixture
def folder(tmp_path):
    tiny("nemotron_h", tmp_path / "source")
    streamq.quantize(tmp_path / "source", tmp_path / "jang", recipe="JANG_4M")
    return tmp_path / "jang"


def test_a_config_counts_only_the_prediction_layers_that_are_there(folder, tmp_path):
    streamq.dequantize(folder, tmp_path / "plain")
    for output, count in ((folder, 1), (tmp_path / "plain", 0)):
        assert json.loads((output / "config.json").read_text())["num_nextn_predict_layers"] == count
        assert any(name.startswith("mtp.") for name in raw_tensors(output)) == count


def respell(folder, old, new):
    edit_tensors(
        folder, lambda t: t.update({n.replace(old, new): t.pop(n) for n in list(t) if old in n})
    )
    config = folder / "config.json"
    config.write_text(config.read_text().replace(old, new))


def test_the_converter_s_names_are_read_or_blamed(folder, tmp_path):
    streamq.dequantize(folder, tmp_path / "ours")
    respell(folder, "switch_mlp.fc1", "switch_mlp.up_proj")
    respell(folder, "switch_mlp.fc2", "switch_mlp.down_proj")
    streamq.dequantize(folder, tmp_path / "theirs")
    assert raw_tensors(tmp_path / "theirs") == raw_tensors(tmp_path / "ours")
    respell(folder, "switch_mlp", "stack")
    with pytest.raises(streamq.InputError, match="JANG's own converter"):
        streamq.plan(folder)
