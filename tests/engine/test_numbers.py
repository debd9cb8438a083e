"""Unusual weights, row lengths and importance, through whole jobs of every target."""

import re
import shutil

import numpy as np
import pytest
from support.files import edit_tensors, load_tensors, looks_finished, manifest_of
from support.gguf_sources import write_imatrix
from support.imatrices import write_gguf
from support.number_jobs import (
    EXPERT,
    JOBS,
    NORM,
    QUERY,
    every_job,
    options,
    plain,
    small_model,
    written,
)
from support.read_back import opened
from support.targets import every_quantizing_target

import streamq

__all__ = ["options", "plain"]


def edited(model, folder, change):
    edit_tensors(shutil.copytree(model, folder), change)
    return folder


def decoded(source, output, *names):
    model, read = opened(source, output)
    return [read(next(w for w in model.weights if w.stored.name == name)) for name in names]


@pytest.fixture(scope="module")
def awkward(plain):
    def change(tensors):
        for rows in (tensors[QUERY], tensors[EXPERT]):
            rows[0], rows[1], rows[2], rows[3] = 0, -0.0, 0.37, 0
            rows[3, 200], rows[4], rows[5] = 40, abs(rows[4]) + 1, rows[5] * 1e-38
        tensors[EXPERT.replace("down", "up")].fill(0)  # Nothing then meets the expert's down_proj.
        tensors[NORM][:64] = 0

    return edited(plain, plain.parent / "awkward", change)


@every_job
def test_zero_constant_spiked_positive_and_subnormal_rows(options, awkward, tmp_path):
    streamq.quantize(awkward, tmp_path / "out", **options)
    assert streamq.verify(tmp_path / "out", source=awkward).ok
    names, exact = (QUERY, EXPERT, EXPERT.replace("down", "up")), load_tensors(awkward)
    for name, found in zip(names, decoded(awkward, tmp_path / "out", *names), strict=True):
        expected = exact[name].astype(np.float32)
        assert not found[:2].any()
        misses, sizes = (np.linalg.norm(each, axis=1) for each in (found - expected, expected))
        assert (misses <= 0.3 * sizes + 1e-5).all()


@pytest.mark.parametrize(
    ("job", "size"), [*((job, 1e9) for job in JOBS), *((j, 1e5) for j in JOBS if "gguf" in j)]
)
def test_values_beyond_f16_are_kept_or_named(job, size, options, plain, tmp_path):
    def change(tensors):
        tensors[QUERY][70, 5], tensors[NORM][3] = size, size

    source, output = edited(plain, tmp_path / "source", change), tmp_path / "out"
    try:
        streamq.quantize(source, output, **options)
    except streamq.InputError as error:
        assert re.search(r"[qkv]_proj.weight holds \S+ at .*, too (large|small) for", str(error))
        assert job == "nvfp4" or (job.startswith("gguf") and size > 1e5)
        assert not looks_finished(output)
        return
    assert streamq.verify(output, source=source).ok
    query, norm = decoded(source, output, QUERY, NORM)
    assert norm[3] == pytest.approx(size, rel=0.005)
    assert query[70, 5] == pytest.approx(size, rel=0.25)
    rest = load_tensors(source)[QUERY][128:].astype(np.float32)
    assert np.linalg.norm(query[128:] - rest) < 0.3 * np.linalg.norm(rest)


def test_a_spike_in_a_budgets_sample_does_not_starve_its_tensor(tmp_path):
    source = small_model(tmp_path / "source")
    # Some experts' samples are then all spikes.
    edit_tensors(source, lambda t: [t[QUERY][::8, 5].fill(1000), t[EXPERT][:, 5].fill(1000)])
    groups = streamq.plan(source, bpw=9, method="search").groups
    codecs = [group.codec for group in groups if re.search("q_proj|down_proj", group.name)]
    assert len(codecs) == 2
    assert all(re.match("affine-[68]|copy", codec) for codec in codecs)


def test_a_fallback_to_f16_names_what_it_cannot_hold(tmp_path):
    source = small_model(tmp_path / "source", width=40)
    edit_tensors(source, lambda tensors: tensors[EXPERT].put(41, 2**17))
    with pytest.raises(streamq.InputError, match=r"131072 at .1, 1., too large for ggml-f16"):
        streamq.quantize(source, tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("target", "width", "fallback"),
    [
        ("mlx", 96, "affine-4-g32"),
        ("mlx", 40, "copy"),
        ("jang", 96, "affine-4-g32"),
        ("gguf", 96, "ggml-q8_0"),
        ("gguf", 40, "ggml-f16"),
        ("compressed-tensors", 96, "ct-int4-g32"),
        ("compressed-tensors", 40, "copy"),
        ("auto-round", 40, "copy"),
    ],
)
def test_rows_that_no_group_divides(target, width, fallback, tmp_path):
    source, output = small_model(tmp_path / "source", width=width), tmp_path / "out"
    plan = streamq.plan(source, to=target)
    assert {group.codec for group in plan.fallbacks} == {fallback}
    assert any(f"rows of {width} do not divide" in warning for warning in plan.warnings)
    with pytest.raises(streamq.InputError, match=rf"(?s)--strict refuses.*rows of {width}"):
        streamq.quantize(source, output, to=target, strict=True)
    assert not output.exists()
    streamq.quantize(source, output, to=target)
    files = (output / file["name"] for file in manifest_of(output)["files"])
    assert sum(file.stat().st_size for file in files) == plan.output_bytes
    assert streamq.verify(output, source=source).ok


@every_quantizing_target
def test_an_expert_that_was_never_routed_is_neutral_and_alone_in_that(target, plain, tmp_path):
    results = []
    for name, unrouted in (("all", ()), ("some", (1,))):
        write_imatrix(tmp_path / f"{name}.gguf", plain.parent / "model.gguf", unrouted=unrouted)
        asked = JOBS[f"{target}-imatrix"] | {"imatrix": tmp_path / f"{name}.gguf"}
        warnings = streamq.quantize(plain, tmp_path / name, **asked).warnings
        assert any("never saw 3 of" in warning for warning in warnings) == bool(unrouted)
        results.append(decoded(plain, tmp_path / name, EXPERT, EXPERT.replace(".1.", ".2."), QUERY))
    assert [np.array_equal(*pair) for pair in zip(*results, strict=True)] == [False, True, True]
    exact = load_tensors(plain)[EXPERT].astype(np.float32)
    assert np.linalg.norm(results[1][0] - exact) < np.linalg.norm(results[0][0] - exact)


@every_quantizing_target
def test_zeros_in_an_imatrix_are_neutral_and_nan_or_a_wrong_length_is_refused(
    target, plain, tmp_path
):
    def asked(name, row):
        entry = np.float32([row]), np.ones((1, 1), np.float32)
        imatrix = write_gguf(tmp_path / f"{name}.gguf", {"blk.0.attn_q.weight": entry})
        return JOBS[f"{target}-imatrix"] | {"imatrix": imatrix}

    half = np.random.default_rng(0).lognormal(0, 2, 128).tolist()
    rows = {"zeros": [0] * 256, "ones": [1] * 256, "half": [0] * 128 + half}
    for name, row in rows.items():
        result = streamq.quantize(plain, tmp_path / name, **asked(name, row))
        assert any("imatrix guides 3 of the" in note for note in result.notes)  # q, k and v.
        assert any("has no entry for" in warning for warning in result.warnings)
    assert written(tmp_path / "zeros") == written(tmp_path / "ones") != written(tmp_path / "half")
    exact = load_tensors(plain)[QUERY].astype(np.float32)
    neutral, partial = (
        np.linalg.norm((decoded(plain, tmp_path / name, QUERY)[0] - exact)[:, :128])
        for name in ("ones", "half")
    )
    assert partial < 1.25 * neutral

    for row, cause in (([1] * 255 + [np.nan], "importance nan"), ([1] * 128, "needs 256")):
        with pytest.raises(streamq.InputError, match=cause):
            streamq.plan(plain, **asked("bad", row))
