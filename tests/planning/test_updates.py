"""Choices that changed after jobs were stored: new jobs get them, and older ones go on without."""

import json

import numpy as np
import pytest
from support.files import contents, flip_bit, manifest_of, raw_tensors
from support.gguf_sources import gguf_ready, tensors_in, write_hollow
from support.imatrices import write_gguf
from support.interrupting import interrupt
from support.plans import plan_of
from support.tokenizer_files import write_byte_bpe

import streamq
from streamq.planning import updates
from streamq.planning.settings import SECOND_SEARCH, SHARED_IMPORTANCE, WITH_METADATA

STACK, MATRIX = ("BF16", (2, 4, 256)), ("BF16", (4, 256))


@pytest.fixture
def before_updates(monkeypatch):
    def run(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(updates, "offered", lambda *_: ())
            return function(*arguments, **options)

    return run


def codecs_of(source, **options):
    return {tensor.name: tensor.codec for tensor in plan_of(source, **options).layout.tensors}


def imatrix_of(path, rows):
    entries = {
        f"blk.{layer}.{name}.weight": (row, np.ones((len(row), 1), np.float32))
        for name, row in rows.items()
        for layer in range(2)
    }
    return write_gguf(path, entries)


def importance(seed, matrices=1):
    return np.random.default_rng(seed).lognormal(0, 3, (matrices, 256)).astype(np.float32)


@pytest.mark.parametrize(
    ("architecture", "preset", "name", "tensor", "before", "now"),
    [
        ("deepseek2", "MXFP4_MOE", "attn_k_b", STACK, "ggml-mxfp4", "ggml-q8_0"),
        ("minimax-m3", "Q4_0", "indexer.k_proj", MATRIX, "ggml-q4_0", "copy"),
        ("deepseek41", "Q4_0", "engram_gate", MATRIX, "ggml-q4_0", "copy"),
        ("glm5-next", "Q4_0", "hc_attn_fn", MATRIX, "ggml-q4_0", "copy"),
        ("glm5-next", "Q4_0", "attn_q_a", MATRIX, "ggml-q4_0", "ggml-q8_0"),
        ("deepseek4", "Q4_0", "hc_attn_fn", MATRIX, "ggml-q4_0", "ggml-q4_0"),
        ("qwen4exp", "Q3_K_L", "attn_qkv_gate", MATRIX, "ggml-q3_k", "ggml-q5_k"),
    ],
)
def test_llama_quantize_s_newer_choices(
    architecture, preset, name, tensor, before, now, before_updates, tmp_path
):
    name = f"blk.0.{name}.weight"
    source = write_hollow(tmp_path / "m.gguf", architecture, {name: tensor}, block_count=1)
    assert before_updates(codecs_of, source, recipe=preset) == {name: before}
    assert codecs_of(source, recipe=preset) == {name: now}
    older = before_updates(streamq.plan, source, recipe=preset)
    assert (streamq.plan(source, recipe=preset).fingerprint == older.fingerprint) == (before == now)


@pytest.fixture(params=["llama.cpp", "pre-tokenizer", "importance"])
def changed_job(request, tmp_path):
    source = gguf_ready(tmp_path / "source", "llama")
    if request.param == "pre-tokenizer":
        return write_byte_bpe(source, "chatglm-bpe"), {}
    if request.param == "llama.cpp":
        (source / "generation_config.json").write_text('{"suppress_tokens": [7, 9]}')
        return source, {}
    return source, {"imatrix": imatrix_of(tmp_path / "imatrix.gguf", {"ffn_up": importance(0)})}


def test_an_older_job_goes_on_as_it_began(changed_job, before_updates, small_pieces, tmp_path):
    source, imatrix = changed_job
    options = {"recipe": "Q4_0", "method": "rtn", **imatrix}
    whole, broken, again = (tmp_path / name / "m.gguf" for name in ("whole", "broken", "again"))
    before_updates(streamq.quantize, source, whole, **options)
    good = contents(whole.parent)

    done = before_updates(interrupt, source, broken, **options)
    resumed = streamq.quantize(source, broken, **options)
    assert resumed.pieces_resumed == done
    assert any("lacks the right tokenizer." in text for text in resumed.warnings) == (not imatrix)
    assert broken.read_bytes() == whole.read_bytes()
    assert streamq.quantize(source, whole, **options).already_finished
    gate = tensors_in(whole)["blk.0.ffn_gate.weight"].data_offset
    flip_bit(whole, 8 * (gate + 5))
    assert streamq.verify(whole, source=source, repair=True, **imatrix).repaired
    assert contents(whole.parent) == good
    streamq.quantize(source, again, recipe=f"{whole}.streamq-manifest.json", **imatrix)
    assert again.read_bytes() == whole.read_bytes()

    streamq.quantize(source, again, restart=True, **options)
    assert again.read_bytes() != whole.read_bytes()
    assert streamq.quantize(source, again, **options).already_finished
    assert streamq.verify(again, source=source).ok


@pytest.mark.parametrize("options", [{}, {"recipe": "W4A16"}, {"bpw": 5}], ids=str)
def test_an_older_job_keeps_the_first_search(options, before_updates, small_pieces, tmp_path):
    source = gguf_ready(tmp_path / "source", "llama")
    whole, broken, again = (tmp_path / name for name in ("whole", "broken", "again"))
    before_updates(streamq.quantize, source, whole, **options)
    good = raw_tensors(whole)

    done = before_updates(interrupt, source, broken, **options)
    assert streamq.quantize(source, broken, **options).pieces_resumed == done
    assert raw_tensors(broken) == good
    flip_bit(weights := whole / "model.safetensors", 8 * (weights.stat().st_size // 2))
    assert streamq.verify(whole, source=source, repair=True).repaired
    assert raw_tensors(whole) == good
    streamq.quantize(source, again, recipe=whole / "streamq-manifest.json")
    assert raw_tensors(again) == good

    streamq.quantize(source, again, restart=True, **options)
    assert raw_tensors(again) != good
    streamq.quantize(source, whole, restart=True, recipe=again / "streamq-manifest.json")
    assert raw_tensors(whole) == raw_tensors(again)


@pytest.mark.parametrize(
    ("options", "is_named"),
    [
        ({}, True),
        ({"method": "rtn"}, False),
        ({"recipe": "NVFP4A16", "method": "search"}, False),
        ({"to": "gguf"}, False),
    ],
    ids=str,
)
def test_only_jobs_that_the_second_search_changes_name_it(options, is_named, tmp_path):
    source = gguf_ready(tmp_path / "source", "llama", headers_only=True)
    assert (SECOND_SEARCH in plan_of(source, **options).settings.updates) == is_named


def test_suppressed_tokens_are_recorded(tmp_path):
    source = gguf_ready(tmp_path / "source", "llama", headers_only=True)
    settings = {"suppress_tokens": [7, 9, 512, -1]}
    (source / "generation_config.json").write_text(json.dumps(settings))
    [file] = plan_of(source, recipe="Q8_0").files.weights
    listed = np.array([9, 5, 2, 0, 7, 9], "<i4").tobytes()  # An array of two INT32.
    assert b"tokenizer.ggml.suppress_tokens" + listed in file.header


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"to": "gguf", "recipe": "Q4_0"}),
        ("qwen3_moe", {"to": "gguf", "recipe": "Q4_0"}),
        ("qwen3_moe", {"to": "mlx"}),
        ("llama", {"recipe": "W4A16"}),
    ],
)
def test_weights_that_read_one_input_share_its_importance(family, options, tmp_path):
    source = gguf_ready(tmp_path / "source", family)
    ending, matrices = ("_exps", 3) if "moe" in family else ("", 1)
    rows = {"attn_k": importance(0), f"ffn_up{ending}": importance(1, matrices)}
    rows["attn_output"] = importance(2)  # It is as wide, but reads something else.
    rest = dict.fromkeys(("attn_q", "attn_v"), rows["attn_k"])
    rest[f"ffn_gate{ending}"] = rows[f"ffn_up{ending}"]
    weights = {}
    for name, own in (("partial", rows), ("whole", rows | rest)):
        imatrix, output = imatrix_of(tmp_path / f"{name}.imatrix", own), tmp_path / name
        result = streamq.quantize(source, output, imatrix=imatrix, **options)
        [lacking] = [warning for warning in result.warnings if "no entry" in warning]
        assert "down" in lacking and "gate" not in lacking
        named = {*manifest_of(output)["settings"].get("updates", ())} - {
            WITH_METADATA,
            SECOND_SEARCH,
        }
        assert named == ({SHARED_IMPORTANCE} if name == "partial" else set())
        if options.get("to") == "gguf":
            weights[name] = {n: bytes(t.data) for n, t in tensors_in(output / "model.gguf").items()}
        else:
            weights[name] = raw_tensors(output)
    assert weights["partial"] == weights["whole"]
