"""The report's figures, where it goes, and how it looks in a browser."""

import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from generate_checkpoint import generate
from support.browser import CHROMIUM, seen
from support.commands import run_json
from support.files import NUMPY, contents, edit_tensors, load_tensors
from support.gguf_sources import gguf_ready

import streamq
from streamq import report
from streamq.containers.locations import output_at
from streamq.engine.state.manifest import read_manifest
from streamq.recipes.patterns import expand
from streamq.reports.entries import entries_of, total
from streamq.reports.page import page

STORED = Path(__file__).parents[1] / "stored/version-1"
TAG = "<img src=x onerror=\"document.body.remove()\"></table><h1 title='&amp;'>"
in_a_browser = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


def manifest_at(output):
    return read_manifest(output_at(output))


@pytest.mark.quick
def test_the_command_leaves_the_output_as_it_was(reference, tmp_path):
    output = shutil.copytree(reference, tmp_path / "out")
    written = run_json("report", output)
    assert written["file"] == str(tmp_path / "out.report.html")
    first = Path(written["file"]).read_bytes()
    assert Path(report(output).file).read_bytes() == first
    assert contents(output) == contents(reference)
    assert streamq.verify(output).ok


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("out/report.html", "inside the output"),
        ("link/report.html", "inside the output"),
        ("notes.html", "not a report"),
        ("out", "not a report"),
        ("absent/report.html", "no such folder"),
    ],
)
def test_a_bad_destination_is_refused(name, cause, reference, tmp_path):
    output = shutil.copytree(reference, tmp_path / "out")
    (tmp_path / "link").symlink_to(output)
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(streamq.InputError, match=cause):
        report(output, tmp_path / name)
    assert (tmp_path / "notes.html").read_text() == "mine"
    assert contents(output) == contents(reference)


@pytest.mark.parametrize(("name", "cause"), [("source", "not an out"), ("interrupted", "unfinish")])
def test_only_a_finished_output_has_a_report(name, cause, tmp_path):
    with pytest.raises(streamq.StreamqError, match=cause):
        report(STORED / name, tmp_path / "report.html")


@pytest.mark.quick
@pytest.mark.parametrize("name", ["finished", "finished.zarr", "by-recipe", "global-scales"])
def test_released_manifests_have_reports(name, tmp_path):
    report(STORED / name, tmp_path / "report.html")
    manifest = manifest_at(STORED / name)
    assert total(entries_of(manifest)).error == pytest.approx(manifest.error.relative, rel=1e-4)
    text = (tmp_path / "report.html").read_text()
    assert f"{manifest.error.relative:.2%}" in text
    assert "expert down, layer 0" in text
    assert ("one error for each stack" in text) == (name != "global-scales")


@pytest.mark.quick
@pytest.mark.parametrize("to", ["mlx", "gguf", "compressed-tensors", "auto-round", "safetensors"])
def test_roles_and_layers_are_the_plans(to, tmp_path):
    source = gguf_ready(tmp_path / "source", "granitemoe", experts=2, width=32)
    options = {"to": to, **({"recipe": "BF16"} if to == "gguf" else {"bits": 16})}
    streamq.quantize(source, tmp_path / "out", **options)
    entries = entries_of(manifest_at(tmp_path / "out"))
    planned = streamq.plan(source, explain="*", **options).explanations
    if to == "safetensors":  # Its plan knows no family.
        assert {"attention_q", "expert_gate", "expert_down"} < {entry.role for entry in entries}
    else:
        found = {entry.name: (entry.role, entry.layer and entry.layer[1]) for entry in entries}
        assert found == {each.name: (each.role, each.layer) for each in planned}


@pytest.mark.usefixtures("small_pieces")
def test_each_expert_of_a_fused_source_has_its_own_error(tmp_path):
    source = generate(tmp_path / "source", "granitemoe", layers=1, experts=3)
    streamq.quantize(source, tmp_path / "out", method="rtn")
    stack = next(e for e in entries_of(manifest_at(tmp_path / "out")) if e.role == "expert_down")
    exact = load_tensors(source)["model.layers.0.block_sparse_moe.output_linear.weight"]
    exact = exact.astype(np.float32)
    lost = np.asarray(streamq.open(tmp_path / "out")[stack.name]) - exact
    errors = np.linalg.norm(lost, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))
    assert stack.experts == pytest.approx(dict(enumerate(errors)), rel=1e-3)


@pytest.mark.parametrize("to", ["mlx", "compressed-tensors"])
def test_fallbacks_are_the_plans(to, tmp_path):
    source = generate(tmp_path / "source", layers=1, experts=2, width=48)
    options = {"to": to, "method": "rtn", "rule": "mlp.gate=affine-4-g128"}
    streamq.quantize(source, tmp_path / "out", **options)
    manifest, planned = manifest_at(tmp_path / "out"), streamq.plan(source, **options).fallbacks
    entries = entries_of(manifest)
    assert len(planned) == (1 if to == "mlx" else 4)  # Joined matrices, and the router.
    assert sorted(entry.reason for entry in entries if entry.is_fallback) == sorted(
        group.reason for group in planned for _ in range(group.count)
    )


@in_a_browser
def test_a_browser_shows_the_figures_and_takes_names_for_text(model, tmp_path):
    values = np.random.default_rng(0).normal(size=(8, 64)).astype(NUMPY["BF16"])
    edit_tensors(model, lambda t: t.update({TAG: values, f"{TAG}\x1b": values[:, :48].copy()}))
    output, rules = tmp_path / "<b>out", ["v_proj=affine-8-g64", "<img*=affine-3-g32"]
    result = streamq.quantize(model, output, to="safetensors", method="rtn", rule=rules)
    shown = seen(Path(report(output).file))
    assert not {"img", "b", "script", "link", "a"} & {*shown["tags"]}
    assert shown["text"]["header"].startswith("<b>out")
    assert f"{result.bits_per_weight:.3f}" in shown["text"]["header"]
    assert shown["text"]["worst"].index(TAG) < shown["text"]["worst"].index("model.")
    assert f"{TAG}\\x1b" in shown["text"]["fallbacks"]
    bits, errors = (
        {cell["title"].partition(";")[0]: cell for cell in shown["cells"][name]}
        for name in ("bits", "error")
    )
    wide, usual = "attention v, layer 1", "expert up, layer 0"
    assert (bits[wide]["text"], bits[usual]["text"]) == ("8.5", "4.5")
    assert float(errors[wide]["text"]) < 1 < 8 < float(errors[usual]["text"])
    assert all(cells[wide]["colour"] != cells[usual]["colour"] for cells in (bits, errors))
    assert len(shown["boxes"]) == 6
    assert all("12 experts" in box for box in shown["boxes"])


@in_a_browser
def test_33000_tensors_make_a_small_page(reference, tmp_path):
    manifest, replace = manifest_at(reference), msgspec.structs.replace
    like = next(output for output in manifest.outputs if "q_proj" in output.name)
    names = [
        f"model.layers.{layer}.mlp.experts.{expert}.{kind}_proj.weight"
        for layer in range(43)
        for expert in range(256)
        for kind in ("gate", "up", "down")
    ]
    errors = np.random.default_rng(0).uniform(0.08, 0.1, len(names)).tolist()
    manifest.outputs = [
        replace(
            like,
            name=name,
            error=replace(like.error, relative=error),
            fallback="too narrow" if "down" in name else None,
        )
        for name, error in zip(names, errors, strict=True)
    ]
    (file := tmp_path / "large.html").write_text(page("large", manifest, entries_of(manifest)))
    shown = seen(file)
    assert file.stat().st_size < 200_000
    assert shown["overflow"] == 0
    assert [cell["width"] > 15 for cell in shown["cells"]["error"]] == [True] * 43 * 3
    assert len(shown["boxes"]) == 43 * 3
    assert names[np.argmax(errors)] in shown["text"]["worst"]
    [folded] = [word for word in shown["text"]["fallbacks"].split() if word.startswith("model.")]
    assert list(expand(folded)) == names[2::3]
