"""Outputs read back as the source's weights. tests/runtimes has the peers' files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from generate_checkpoint import generate
from support.files import edit_json, edit_tensors, load_tensors
from support.gguf_sources import gguf_ready
from support.quantized_sources import deepseek_v3, requantized
from support.read_back import assert_near, opened, source_model

import streamq
from streamq.evaluation.outputs import open_output
from streamq.models.roles import Role
from streamq.models.weights import read_values

pytestmark = pytest.mark.quick

SIZES = {"layers": 1, "experts": 2, "width": 128}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """Its experts are fused, and GGUF reorders its query and key rows."""
    return gguf_ready(tmp_path_factory.mktemp("granite") / "source", "granitemoe", **SIZES)


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        ("out", {}, "MLX"),
        ("out", {"to": "jang"}, "JANG"),
        ("out.zarr", {"shard_size": "100KB"}, "MLX"),
        ("out.gguf", {"recipe": "Q8_0"}, "GGUF"),
        ("out.gguf", {"recipe": "Q8_0", "shard_size": "200KB"}, "GGUF"),
        ("out.zarr", {"to": "gguf", "recipe": "Q8_0"}, "GGUF"),
        ("out", {"to": "compressed-tensors"}, "compressed-tensors"),
        ("out", {"to": "auto-round", "bits": 4}, "auto-round"),
    ],
)
@pytest.mark.usefixtures("small_pieces")
def test_each_target_has_the_error_that_its_job_measured(name, options, kind, granite, tmp_path):
    result = streamq.quantize(granite, tmp_path / name, method="rtn", **options)
    if name != "out.zarr":
        next(tmp_path.rglob("*streamq-manifest.json")).unlink()
    model, output = opened(granite, tmp_path / name)
    assert output.kind == kind
    assert 0.8 * result.output_bytes < output.weight_bytes < result.output_bytes
    assert [("activations" in note) for note in output.notes] == [True] * (kind == "auto-round")
    assert_near(model, output, 0.15)
    error = energy = 0.0
    for weight in model.weights:
        source = read_values(model.checkpoint.source.folder, weight)
        if (own := np.square(output(weight) - source).sum()) > 0:
            error, energy = error + own, energy + np.square(source).sum()
    assert (error / energy) ** 0.5 == pytest.approx(result.relative_error, rel=0.002)


def test_a_dequantized_folder_is_its_mlx_source(reference, tmp_path):
    streamq.dequantize(reference, tmp_path / "plain")
    model, output = opened(reference, tmp_path / "plain")
    assert output.kind == "unquantized"
    assert_near(model, output, 0)


def test_integers_of_two_widths_with_the_same_shapes(tmp_path):
    source = generate(tmp_path / "source", "llama", layers=1, width=128)
    rules = ["up_proj=ct-int8-g64", "gate_proj=ct-int8-g64", "o_proj=ct-int4-g32-asym"]
    streamq.quantize(source, tmp_path / "out", to="compressed-tensors", method="rtn", rule=rules)
    assert_near(*opened(source, tmp_path / "out"), 0.15)


@pytest.mark.parametrize("to", ["mlx", "gguf", "compressed-tensors", "bf16"])
def test_a_source_that_is_quantized_itself(to, tmp_path):
    source = gguf_ready(tmp_path / "source", **SIZES)
    requantized(source, deepseek_v3)
    options = {"recipe": "BF16"} if to == "gguf" else {"bits": 16}
    streamq.quantize(source, tmp_path / "out", to=to, **options)
    assert_near(*opened(source, tmp_path / "out"), 0)
    assert_near(*opened(source, source), 2**-8)  # Only a source is rounded to BF16.


def test_an_unfinished_output_is_refused():
    stored = Path(__file__).parents[1] / "stored/version-1"
    with pytest.raises(streamq.StreamqError, match="unfinished"):
        opened(stored / "source", stored / "interrupted")


def test_an_unknown_family(tmp_path):
    source = generate(tmp_path / "source", **SIZES, model_type="novel")
    for to in ("mlx", "compressed-tensors"):
        streamq.quantize(source, tmp_path / to, to=to, method="rtn")
        assert_near(*opened(source, tmp_path / to), 0.15)


def test_a_gguf_file_may_hold_a_head_where_the_source_ties_it(granite, tmp_path):
    streamq.quantize(granite, tmp_path / "out.gguf", recipe="Q8_0", method="rtn")
    model = source_model(granite)
    embedding, head = (
        next(w for w in model.weights if w.spec.role is role)
        for role in (Role.EMBEDDING, Role.HEAD)
    )
    untied = open_output(tmp_path / "out.gguf", model)
    model.weights.remove(head)
    tied = open_output(tmp_path / "out.gguf", model)
    np.testing.assert_array_equal(tied(embedding), untied.as_head(embedding))
    np.testing.assert_array_equal(tied.as_head(embedding), untied(head))


def test_so_may_a_folder(tmp_path):
    untied = generate(tmp_path / "untied", "llama", layers=1)
    source = shutil.copytree(untied, tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors.pop("lm_head.weight"))
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=True))
    model, output = opened(source, untied)
    embedding = next(w for w in model.weights if w.spec.role is Role.EMBEDDING)
    np.testing.assert_array_equal(output.as_head(embedding), load_tensors(untied)["lm_head.weight"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "does not resemble"),
        ({"layers": 1}, "2 layers, not 1"),
        ({"experts": 8}, r"is \[12, 128\], not \[8, 128\]"),
        ({"family": "llama"}, r"mlp.gate_proj.weight is missing"),
    ],
)
def test_an_output_of_another_model_is_refused(changes, cause, reference, tmp_path):
    other = generate(tmp_path / "other", **{"experts": 12} | changes)
    with pytest.raises(streamq.InputError, match=f"(?s)does not hold the weights of.*{cause}"):
        opened(other, reference)


def test_a_missing_weight_is_not_taken_from_the_source(model, tmp_path):
    output = shutil.copytree(model, tmp_path / "out")
    edit_tensors(output, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(streamq.InputError, match=r"model\.norm\.weight is missing"):
        opened(model, output)


def test_codes_without_a_config_are_refused(model, tmp_path):
    streamq.quantize(model, tmp_path / "out", to="safetensors", method="rtn")
    with pytest.raises(streamq.InputError, match=r"has no config\.json"):
        opened(model, tmp_path / "out")
