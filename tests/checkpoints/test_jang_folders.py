"""JANG folders as sources, and what --to jang carries over or refuses."""

import json

import numpy as np
import pytest
import recipe_models
from generate_checkpoint import generate
from support.commands import run
from support.files import edit_json, load_tensors
from support.recipes import recipe_file

import streamq
from streamq.checkpoints.checkpoint import read_checkpoint
from streamq.checkpoints.source import find_source
from streamq.families.generic import read_generic

SHIFTING = 'extends = ["qwen3_moe"]\n[weights.final_norm]\nadd = 1.0'
NORM = "model.norm.weight"


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("model_type", "marked", "has_jang_config", "is_shifted"),
    [
        ("qwen3_next", False, True, False),
        ("qwen3_next", True, True, True),
        ("qwen3_next", False, False, True),
        ("mystery", False, True, True),
    ],
)
def test_norms_are_shifted_where_jang_s_loader_does(
    model_type, marked, has_jang_config, is_shifted, tmp_path
):
    source = generate(tmp_path / "source", experts=2, dtype="F32", model_type=model_type)
    folder, family = tmp_path / "jang", recipe_file(tmp_path, SHIFTING)
    streamq.quantize(source, folder, to="jang", family=family)
    if not marked:
        edit_json(folder / "config.json", lambda config: config.pop("jang_norms_pre_shifted"))
    if not has_jang_config:
        (folder / "jang_config.json").unlink()
    stored = load_tensors(folder)[NORM]
    streamq.quantize(folder, tmp_path / "mlx", family=family)
    np.testing.assert_array_equal(load_tensors(tmp_path / "mlx")[NORM], stored + (not is_shifted))
    streamq.dequantize(folder, tmp_path / "plain", family=family)
    np.testing.assert_array_equal(load_tensors(tmp_path / "plain")[NORM], stored - is_shifted)
    if not is_shifted:
        with pytest.raises(streamq.InputError, match="norms still need 1 added"):
            read_generic(read_checkpoint(find_source(folder, None)), "config.json")


def test_deepseek_v4_is_refused(tmp_path):
    source = recipe_models.deepseek_v4_flash(tmp_path / "source", layers=1)
    with pytest.raises(streamq.InputError, match=r"cannot run deepseek_v4.*--to mlx"):
        streamq.plan(source, recipe="JANG_4M")
    assert streamq.plan(source, recipe="JANG_4M", to="mlx").groups


def jang_recipe(folder, family, names=()):
    block = {"profile": "JANG_4M", "tensor_quantization_manifest": {n: {"bits": 8} for n in names}}
    sections = {"capabilities": {"family": family}, "chat": {"add_bos_token": False}}
    return recipe_file(folder, {"quantization": block, **sections})


def test_a_list_of_another_model_s_names_is_refused(shared_model, tmp_path):
    names = ["lm_head", *(f"backbone.layers.{n}.mixer.in_proj" for n in range(8))]
    with pytest.raises(streamq.InputError, match="for another model"):
        streamq.plan(shared_model, recipe=jang_recipe(tmp_path, "nemotron_h", names))


def test_sections_carry_over_only_within_a_family(shared_model, tmp_path):
    own, again, other = (tmp_path / name for name in ("own", "again", "other"))
    streamq.quantize(shared_model, own, recipe=jang_recipe(tmp_path, "qwen3_moe"))
    streamq.quantize(own, again, to="jang")
    assert read(again / "jang_config.json")["chat"] == {"add_bos_token": False}
    result = streamq.quantize(shared_model, other, recipe=jang_recipe(tmp_path, "nemotron_h"))
    assert any("describe nemotron_h" in warning for warning in result.warnings)
    assert not {"capabilities", "chat"} & read(other / "jang_config.json").keys()


def test_folding_warns_that_sections_are_lost(shared_model, tmp_path):
    result = run("recipe", shared_model, "--recipe", jang_recipe(tmp_path, "qwen3_moe"))
    assert "do not fold into TOML" in " ".join(result.stderr.split())
