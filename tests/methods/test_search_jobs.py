"""Which method a job takes, where its importance comes from, and that it resumes and repairs."""

import json
import shutil

import numpy as np
import pytest
from generate_checkpoint import generate
from support.files import contents, edit_json, edit_tensors, flip_bit, load_tensors, raw_tensors
from support.gguf_sources import gguf_ready
from support.imatrices import write_gguf
from support.interrupting import interrupt

import streamq
from streamq.engine.state.manifest import MANIFEST

pytestmark = pytest.mark.quick

EXPERTS, WIDTH = 4, 128
EXPERT = "model.layers.1.mlp.experts.{}.down_proj.weight"


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Of a family for which the search is the default."""
    folder = tmp_path_factory.mktemp("search") / "model"
    return generate(folder, "granitemoe", experts=EXPERTS, width=WIDTH, fused=True)


@pytest.fixture(scope="module")
def searched(measured):
    assert streamq.quantize(measured, measured.parent / "out").method == "search"
    return measured.parent / "out"


@pytest.fixture(scope="module")
def unmeasured(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("search") / "model", experts=EXPERTS, width=WIDTH)


@pytest.fixture
def imatrix(tmp_path):
    """Each expert of one layer cares for a column of its own."""
    sums = np.ones((EXPERTS, WIDTH), np.float32)
    sums[range(EXPERTS), range(EXPERTS)] = 1e6
    counts = np.ones((EXPERTS, 1), np.float32)
    return write_gguf(tmp_path / "im.gguf", {"blk.1.ffn_down_exps.weight": (sums, counts)})


def test_the_plan_says_which_method_it_takes_and_why(measured, model):
    edit_json(model / "config.json", lambda config: config.update(model_type="mystery"))
    for source, method, reason in (
        (measured, "search", "measures better"),
        (model, "rtn", "a search needs importance"),
    ):
        plan = streamq.plan(source)
        assert plan.method == method
        assert any(reason in note for note in plan.notes)
        assert plan.fingerprint == streamq.plan(source, method=method).fingerprint
    assert streamq.plan(measured, bits=16).method == "rtn"


def test_a_recipe_that_asks_for_mse_gets_the_search(unmeasured, tmp_path):
    recipe = tmp_path / "jang_config.json"
    block = {"profile": "JANG_4M", "quantization_method": "mse", "block_size": 64}
    recipe.write_text(json.dumps({"format": "jang", "quantization": block}))
    plan = streamq.plan(unmeasured, recipe=recipe)
    assert plan.method == "search"
    assert not any("asks for" in warning for warning in plan.warnings)
    overruled = streamq.plan(unmeasured, recipe=recipe, method="rtn")
    assert any("asks for mse. It runs as rtn" in warning for warning in overruled.warnings)


def test_a_search_with_no_importance_is_refused(measured, tmp_path):
    bare = shutil.copytree(measured, tmp_path / "bare", ignore=shutil.ignore_patterns("config.*"))
    assert streamq.plan(bare, to="safetensors").method == "rtn"
    with pytest.raises(streamq.InputError, match="has no importance"):
        streamq.plan(bare, to="safetensors", method="search")


def test_an_imatrix_means_gguf_only_where_nothing_else_is_said(imatrix, tmp_path):
    source = gguf_ready(tmp_path / "model", experts=EXPERTS, width=WIDTH)
    for options, target in (
        ({}, "gguf"),
        ({"method": "rtn"}, "gguf"),
        ({"method": "search"}, "mlx"),
        ({"group_size": 32}, "mlx"),
        ({"rule": "q_proj=affine-8-g64"}, "mlx"),
        ({"recipe": "mixed_3_6"}, "mlx"),
        ({"recipe": "W4A16"}, "compressed-tensors"),
    ):
        plan = streamq.plan(source, imatrix=imatrix, **options)
        assert plan.target == target
        assert any("writes GGUF" in warning for warning in plan.warnings) == (target == "gguf")
    with pytest.raises(streamq.InputError, match="takes no --imatrix"):
        streamq.plan(source, imatrix=imatrix, to="mlx", method="rtn")


@pytest.mark.parametrize("to", ["mlx", "safetensors"])
def test_each_expert_gets_its_own_row(to, unmeasured, imatrix, tmp_path, small_pieces):
    result = streamq.quantize(unmeasured, tmp_path / "out", to=to, imatrix=imatrix)
    assert any("has no entry for" in warning for warning in result.warnings)
    exact, decoded = load_tensors(unmeasured), streamq.open(tmp_path / "out")
    for expert in range(EXPERTS):
        name = EXPERT.format(expert)
        stack = decoded.get("model.layers.1.mlp.switch_mlp.down_proj.weight")
        values = np.asarray(decoded[name] if stack is None else stack[expert], np.float32)
        errors = np.square(values - exact[name].astype(np.float32)).mean(axis=0)
        assert errors.argmin() == expert
        assert errors[expert] < 0.2 * np.median(errors)


def test_the_search_changes_values_but_not_the_format(measured, searched, tmp_path):
    streamq.quantize(measured, tmp_path / "rtn", method="rtn")
    ours, plain = raw_tensors(searched), raw_tensors(tmp_path / "rtn")
    assert {n: t["shape"] for n, t in ours.items()} == {n: t["shape"] for n, t in plain.items()}
    changed = {name for name in ours if ours[name] != plain[name]}
    assert {name for name in ours if name.endswith(".scales")} <= changed
    assert streamq.verify(searched, source=measured).ok


def test_a_search_resumes_after_its_source_was_moved(measured, searched, tmp_path):
    done = interrupt(measured, tmp_path / "out")
    moved = shutil.copytree(measured, tmp_path / "moved")
    assert streamq.quantize(moved, tmp_path / "out").pieces_resumed == done
    assert contents(tmp_path / "out") == contents(searched)


def test_a_job_never_mixes_two_estimates(measured, tmp_path):
    def change(tensors):
        tensors["model.norm.weight"][::2] *= 4

    source = shutil.copytree(measured, tmp_path / "model")
    edit_tensors(source, lambda _: None)
    interrupt(source, tmp_path / "out", share=0.3)
    edit_tensors(source, change)  # In a tensor that no piece has read yet.
    with pytest.raises(streamq.InputError, match="estimated from other weights"):
        streamq.quantize(source, tmp_path / "out")


@pytest.mark.parametrize("lost", ["a piece", "the manifest"])
def test_a_repair_estimates_again(lost, measured, searched, tmp_path):
    output = shutil.copytree(searched, tmp_path / "out")
    if lost == "a piece":
        weights = output / "model.safetensors"
        flip_bit(weights, 4 * weights.stat().st_size)
    else:
        (output / MANIFEST).unlink()
    assert streamq.verify(output, source=measured, repair=True).repaired
    assert contents(output) == contents(searched)


def test_a_job_that_began_with_rtn_keeps_it_until_restarted(measured, searched, tmp_path):
    output = tmp_path / "out"
    interrupt(measured, output, method="rtn")
    assert streamq.plan(measured, output).method == "rtn"
    result = streamq.quantize(measured, output)
    assert result.method == "rtn"
    assert any("add --restart" in note for note in result.notes)
    assert streamq.quantize(measured, output).already_finished
    with pytest.raises(streamq.InputError, match="--method was rtn"):
        streamq.quantize(measured, output, method="search")
    streamq.quantize(measured, output, restart=True)
    assert contents(output) == contents(searched)


def test_a_cap_that_serves_rtn_serves_the_default(measured):
    cap = streamq.plan(measured, method="rtn", workers=1).memory_bytes
    plan = streamq.plan(measured, memory=cap)
    assert plan.method == "rtn"
    assert any("the search needs --memory" in note for note in plan.notes)
    with pytest.raises(streamq.InputError, match="smallest cap"):
        streamq.plan(measured, memory=cap, method="search")


def test_a_search_with_nothing_to_choose_says_so(unmeasured):
    plan = streamq.plan(unmeasured, recipe="FP8_DYNAMIC", method="search")
    assert any("No codec of this job has a search" in note for note in plan.notes)
