"""Nemotron's JANG folders as sources."""

import json

import pytest
from recipe_families import tiny
from support.files import raw_tensors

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
