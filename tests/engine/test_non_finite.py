"""NaN and infinity stop a job, or become zero on request."""

import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from support import quantized_sources as sources
from support.files import contents, edit_json, edit_tensors, flip_bit, looks_finished, manifest_of
from support.gguf_sources import tensors_in
from support.interrupting import interrupt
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
from support.targets import TARGETS

import streamq
from streamq.checkpoints.cuts import Cut
from streamq.cli.main import main
from streamq.containers.safetensors_file import StoredTensor
from streamq.engine.makers import Encode
from streamq.engine.state.manifest import MANIFEST

__all__ = ["options", "plain"]

# A whole column, so that a budget's sample of rows meets it.
PLACES = {EXPERT: np.s_[:, 7], QUERY: np.s_[70, 5], NORM: np.s_[3:5]}
COUNTS = {EXPERT: 256, QUERY: 1, NORM: 2}


def with_values(model, folder, values):
    def change(tensors):
        for name, value in values.items():
            tensors[name][PLACES[name]] = value

    edit_tensors(shutil.copytree(model, folder), change)
    return folder


@pytest.fixture(scope="module")
def spoilt(plain):
    values = {EXPERT: np.nan, QUERY: -np.inf, NORM: np.inf}
    return with_values(plain, plain.parent / "spoilt", values)


@pytest.fixture(scope="module")
def zeroed(plain):
    return with_values(plain, plain.parent / "zeroed", dict.fromkeys(PLACES, 0))


@pytest.mark.parametrize(
    ("job", "name", "value", "position"),
    [
        *((job, QUERY, np.nan, "70, 5") for job in JOBS),
        *((job, NORM, -np.inf, "3") for job in JOBS if job.endswith(("estimate", "bf16"))),
    ],
)
def test_the_job_stops_with_the_place_and_the_cure(name, value, position, options, plain, tmp_path):
    source = with_values(plain, tmp_path / "source", {name: value})
    with pytest.raises(streamq.InputError, match="--replace-non-finite") as caught:
        streamq.quantize(source, tmp_path / "out", **options)
    assert f"model.safetensors: {name} holds {value} at [{position}]" in str(caught.value)
    assert not looks_finished(tmp_path / "out")


@every_job
def test_replacing_gives_the_weights_of_a_source_with_zeros(options, spoilt, zeroed, tmp_path):
    output = tmp_path / "out"
    result = streamq.quantize(spoilt, output, replace_non_finite=True, **options)
    expected = streamq.quantize(zeroed, tmp_path / "expected", **options)
    assert written(output) == written(tmp_path / "expected")
    assert result.relative_error == expected.relative_error
    assert manifest_of(output)["replaced"] == COUNTS
    assert "Replaced 259 NaN or infinite value(s)" in result.warnings[-1]
    assert f"{EXPERT} (256)" in result.warnings[-1]
    assert streamq.verify(output, source=spoilt).ok


def test_the_counts_outlast_a_resume_and_a_repair(spoilt, small_pieces, any_output, tmp_path):
    asked = {"replace_non_finite": True, "method": "search"}
    interrupt(spoilt, any_output, share=0.9, **asked)
    with pytest.raises(streamq.InputError, match="--replace-non-finite was given"):
        streamq.quantize(spoilt, any_output, method="search")
    resumed, again = (streamq.quantize(spoilt, any_output, **asked) for _ in range(2))
    assert (bool(resumed.pieces_resumed), again.already_finished) == (True, True)
    assert resumed.warnings == again.warnings
    assert manifest_of(any_output)["replaced"] == COUNTS

    good = contents(any_output)
    (any_output / MANIFEST).unlink()
    assert streamq.verify(any_output, source=spoilt, repair=True).repaired
    for file in good:
        if file == "model.safetensors" or "down_proj.weight/c.1.0" in file:
            (any_output / file).unlink()
    assert streamq.verify(any_output, source=spoilt, repair=True).repaired
    assert contents(any_output) == good


def test_the_option_leaves_no_trace_unless_given_and_changes_no_sound_weight(plain, tmp_path):
    without, given = tmp_path / "without", tmp_path / "given"
    results = (
        streamq.quantize(plain, without),
        streamq.quantize(plain, given, replace_non_finite=True),
    )
    assert results[0].fingerprint != results[1].fingerprint
    assert results[0].warnings == results[1].warnings
    assert written(without) == written(given)
    assert manifest_of(given)["replaced"] == {}
    assert b"replace" not in (without / MANIFEST).read_bytes()
    assert streamq.plan(plain, recipe=given / MANIFEST).fingerprint == results[1].fingerprint


def test_tuning_refuses_it_and_names_a_command_that_works(spoilt, zeroed, tmp_path):
    with pytest.raises(streamq.InputError, match="dequantize SRC MENDED --replace-non-finite"):
        streamq.plan(spoilt, text=tmp_path / "text", replace_non_finite=True)
    arguments = ["dequantize", str(spoilt), str(tmp_path / "mended"), "--replace-non-finite"]
    ran = CliRunner().invoke(main, arguments)
    assert (ran.exit_code, "Replaced 259" in ran.output) == (0, True)
    for source in (tmp_path / "mended", zeroed):
        streamq.quantize(source, tmp_path / f"{source.name}-out")
    assert written(tmp_path / "mended-out") == written(tmp_path / "zeroed-out")


def test_a_tied_head_with_the_same_nan_is_still_a_twin(tmp_path):
    def tie(tensors):
        tensors["model.embed_tokens.weight"][9, 9] = np.nan
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].astype(np.float32)

    source = small_model(tmp_path / "source")
    edit_tensors(source, tie)
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=True))
    streamq.quantize(source, tmp_path / "out", replace_non_finite=True)
    assert manifest_of(tmp_path / "out")["replaced"] == {"model.embed_tokens.weight": 1}


def test_a_norm_that_the_runtime_stores_shifted_still_gets_its_shift():
    cut = Cut(StoredTensor("norm", "F32", (2,), "file", 0), 0, (2,), add=1.0)
    data, out = np.float32([np.nan, 0.5]).view(np.uint8), np.empty(2, np.float32)
    Encode("copy", "F32", cut, replace_non_finite=True).make(None, [data], [out.view(np.uint8)])
    assert out.tolist() == [1, 1.5]


def _f16_int4(random, name, shape):
    stored, values = sources.kimi_int4(random, name, shape)
    return stored | {f"{name}_scale": stored[f"{name}_scale"].astype(np.float16)}, values


def _f16_int4_by_row(random, name, shape):
    stored, values = _f16_int4(random, name, shape)
    return stored | {f"{name}_scale": stored[f"{name}_scale"][:, :1].copy()}, values


BY_ROW = sources.INT4_SCHEME | {"strategy": "channel", "group_size": None}
# A packer, its config, the tensor, which of its parts, the bits put first in it, and values lost.
SPOILT_SOURCES = {
    "fp8 code": (sources.deepseek_v4, None, QUERY, 0, 0xFF, 1),
    "fp8 exponent": (sources.deepseek_v4, None, QUERY, 1, 0xFF, 128 * 128),
    "fp8 scale": (sources.deepseek_v3, None, QUERY, 1, 0x7FFFFFFF, 128 * 128),
    "fp8 power": (sources.deepseek_v32, None, QUERY, 1, 0x7F800000, 48 * 64),
    "fp4 exponent": (sources.deepseek_v4, None, EXPERT, 1, 0xFF, 32),
    "int4 scale": (sources.kimi_int4, None, EXPERT, 1, 0x7F80, 32),
    "int4 f16 scale": (_f16_int4, sources.INT4_SCHEME, EXPERT, 1, 0x7FFF, 32),
    "int4 row scale": (_f16_int4_by_row, BY_ROW, EXPERT, 1, 0x7FFF, 256),
}


@pytest.mark.parametrize("case", SPOILT_SOURCES)
def test_a_quantized_sources_codes_and_scales(case, tmp_path, monkeypatch):
    packer, scheme, name, part, bits, count = SPOILT_SOURCES[case]

    def spoil(random, own_name, shape):
        stored, values = packer(random, own_name, shape)
        if own_name == name:
            array = [*stored.values()][part]
            array.view(f"u{array.itemsize}")[0, 0] = bits
        return stored, values

    config = sources.compressed_config(scheme) if scheme else sources.BLOCKS[packer]
    monkeypatch.setitem(sources.BLOCKS, spoil, config)
    source = small_model(tmp_path / "source")
    sources.requantized(source, spoil)
    for target in TARGETS:
        output, asked = tmp_path / target, {"to": target}
        asked |= {"gguf": {"recipe": "Q4_0"}, "bf16": {"bits": 16}}.get(target, {})
        with pytest.raises(streamq.InputError) as caught:
            streamq.quantize(source, output, **asked)
        assert f"00001-of-00002.safetensors: {name} holds" in str(caught.value)
        assert "at [0, 0], as decoded with" in str(caught.value)
        assert "of model-00002-of-00002.safetensors" in str(caught.value)
        streamq.quantize(source, output, restart=True, replace_non_finite=True, **asked)
        assert manifest_of(output)["replaced"] == {name: count}
        assert streamq.verify(output, source=source).ok


def test_a_gguf_source_that_is_only_repacked(plain, tmp_path):
    source, output, name = tmp_path / "in.gguf", tmp_path / "out.gguf", "blk.0.attn_q.weight"
    streamq.quantize(plain, source, bits=8)
    good = np.array(tensors_in(source)[name].data).reshape(-1, 34)
    start = tensors_in(source)[name].data_offset + 9 * 34
    for bit in range(10, 15):  # The exponent of a scale.
        if not int(good[9, :2].view("<u2")[0]) >> bit & 1:
            flip_bit(source, 8 * start + bit)
    with pytest.raises(streamq.InputError, match=rf"in.gguf: {name} holds \S+ at .1, 32."):
        streamq.quantize(source, output, bits=8)
    result = streamq.quantize(source, output, bits=8, restart=True, replace_non_finite=True)
    assert f"{name} (32)" in result.warnings[-1]
    found = tensors_in(output)[name].data.reshape(-1, 34)
    assert np.flatnonzero((found != good).any(axis=1)).tolist() == [9]
    assert not found[9, 2:].any()
