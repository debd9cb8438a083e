import json
import os
import shutil
import sys

import numpy as np
import pytest
from generate_checkpoint import generate
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import INDEX, contents, edit_json, edit_tensors, looks_finished, manifest_of

import streamq
from streamq.containers.local_folder import LocalFolder
from streamq.containers.safetensors_file import BadFileError, lay_out, read_header
from streamq.engine import tasks

EXPERT = "model.layers.1.mlp.experts.10.up_proj.weight"


def refusal(source, tmp_path, **options):
    with pytest.raises(streamq.InputError) as caught:
        streamq.quantize(source, tmp_path / "out", **options)
    assert not looks_finished(tmp_path / "out")
    return str(caught.value)


def test_every_bad_shard_is_named_at_once(tmp_path):
    source = generate(tmp_path / "m", experts=12, shard_size=300_000)
    short, pointer, empty, gone = sorted(source.glob("*.safetensors"))[:4]
    size = short.stat().st_size
    os.truncate(short, size - 1)
    pointer.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12345\n")
    empty.write_bytes(b"")
    gone.unlink()
    message = refusal(source, tmp_path)
    assert f"{short.name}: it is truncated: expected {size:,} bytes, found {size - 1:,}" in message
    assert f"{pointer.name}: it is a Git LFS pointer" in message
    assert "expected 12,345 bytes" in message
    assert f"{empty.name}: it is empty" in message
    assert f"{gone.name}: it is missing" in message
    assert not (tmp_path / "out").exists()


def test_a_missing_shard_is_noticed_with_no_index_and_no_family(model, tmp_path):
    (model / INDEX).unlink()
    gone = sorted(model.glob("*.safetensors"))[-1]
    gone.unlink()
    assert f"{gone.name}: it is missing" in refusal(model, tmp_path, to="safetensors")


def test_index_and_headers_are_compared_both_ways(model, tmp_path):
    def swap(index):
        index["weight_map"]["ghost"] = index["weight_map"].pop(EXPERT)

    edit_json(model / INDEX, swap)
    message = refusal(model, tmp_path)
    assert "lacks ghost" in message
    assert f"holds {EXPERT}" in message


@pytest.mark.parametrize("path", ["../x.safetensors", "/x.safetensors"])
def test_an_index_cannot_leave_the_folder(path, model, tmp_path):
    edit_json(model / INDEX, lambda index: index["weight_map"].update({EXPERT: path}))
    assert "outside the model's folder" in refusal(model, tmp_path)


def test_a_second_copy_is_ignored_with_an_index_and_refused_without(model, tmp_path):
    shutil.copy(next(model.glob("*.safetensors")), model / "consolidated.safetensors")
    assert "Ignored consolidated.safetensors" in streamq.plan(model).warnings[0]
    (model / INDEX).unlink()
    assert "also in another file" in refusal(model, tmp_path)


def test_a_pickle_is_never_opened(tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/pytorch_model.bin").write_bytes(b"x")
    assert "save_pretrained" in refusal(tmp_path / "m", tmp_path)


def test_a_missing_source(tmp_path):
    assert "no such file or folder" in refusal(tmp_path / "nothing", tmp_path)


def test_one_file_needs_a_config_for_mlx(model, reference, tmp_path):
    edit_tensors(model, lambda tensors: None)
    streamq.quantize(model / "model.safetensors", model / "inside")
    assert contents(model / "inside") == contents(reference)
    (model / "config.json").unlink()
    assert "--to safetensors" in refusal(model / "model.safetensors", tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(EXPERT), f"{EXPERT} is missing"),
        (lambda t: t.pop("lm_head.weight"), "tie_word_embeddings is false"),
        (lambda t: t.update({EXPERT: t[EXPERT].T.copy()}), "is [128, 64], not [64, 128]"),
        (lambda t: t.update({EXPERT: t[EXPERT].astype(np.float32)}), "in one dtype"),
        (lambda t: t.update({EXPERT.replace("10", "12"): t[EXPERT]}), "no such weight"),
        (lambda t: t.update({EXPERT.replace(".1.", ".2."): t[EXPERT]}), "num_hidden_layers"),
        (lambda t: t.update({"model.mystery.weight": t[EXPERT]}), "not a tensor of this family"),
    ],
)
def test_tensors_are_held_against_the_config(change, cause, model, tmp_path):
    edit_tensors(model, change)
    assert cause in refusal(model, tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mystery", "num_experts": 13}, "'mystery' is not a family"),
        ({"model_type": ["a"]}, "is not a family"),
        ({"hidden_size": "128"}, "hidden_size is '128'"),
        ({"num_experts": None}, "num_experts is missing"),
        ({"num_hidden_layers": 10**9}, "is missing"),
        ({"rope_scaling": 4}, "rope_scaling is 4"),
        ({"mlp_only_layers": 0}, "mlp_only_layers is 0"),
    ],
)
def test_a_bad_config_is_explained(change, cause, model, tmp_path):
    edit_json(model / "config.json", lambda config: config.update(change))
    assert cause in refusal(model, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_gives_the_same_plan(encoding, model, shared_model):
    for file in (model / "config.json", model / INDEX):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert streamq.plan(model).fingerprint == streamq.plan(shared_model).fingerprint


@pytest.mark.parametrize(
    ("name", "position", "value"),
    [(EXPERT, (63, 5), np.nan), (EXPERT, (0, 0), -np.inf), ("model.norm.weight", (9,), np.inf)],
)
def test_a_non_finite_weight_is_placed_and_the_job_can_go_on(
    name, position, value, model, shared_model, reference, small_pieces, tmp_path
):
    edit_tensors(model, lambda tensors: tensors[name].__setitem__(position, value))
    assert f"model.safetensors: {name} holds {value} at {list(position)}" in refusal(
        model, tmp_path
    )
    streamq.quantize(shared_model, tmp_path / "out")
    weights = "model.safetensors"
    assert contents(tmp_path / "out")[weights] == contents(reference)[weights]


def test_a_position_in_a_fused_tensor_is_the_tensors_own(tmp_path):
    source = generate(tmp_path / "m", experts=4, fused=True)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    edit_tensors(source, lambda tensors: tensors[name].__setitem__((3, 100, 7), np.nan))
    assert f"{name} holds nan at [3, 100, 7]" in refusal(source, tmp_path)


def test_a_tied_head_is_dropped_only_if_it_equals_the_embedding(model, tmp_path):
    edit_json(model / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert "lm_head.weight differs" in refusal(model, tmp_path)
    edit_tensors(model, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
    streamq.quantize(model, tmp_path / "tied")
    records = {record["name"]: record for record in manifest_of(tmp_path / "tied")["tensors"]}
    assert records["lm_head.weight"]["status"] == "dropped"


@pytest.mark.parametrize("change", [lambda file: os.truncate(file, 20_000), os.utime])
def test_a_source_that_changes_in_mid_run_is_not_published(change, model, tmp_path, monkeypatch):
    def meddle(stage, done, total):
        if done:
            change(sorted(model.glob("*.safetensors"))[-1])

    monkeypatch.setattr(tasks, "MOST_PIECES_IN_TASK", 4)
    with pytest.raises(streamq.StreamqError, match="same command again"):
        streamq.quantize(model, tmp_path / "out", workers=1, progress=meddle)
    assert not looks_finished(tmp_path / "out")


def header_problem(folder, data):
    (folder / "f").write_bytes(data)
    try:
        tensors = read_header(LocalFolder(folder), "f", len(data)).tensors
    except BadFileError as error:
        return str(error)
    assert all(0 < tensor.offset <= len(data) - tensor.size for tensor in tensors)
    return None


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"dtype": "F32", "shape": [2], "data_offsets": [4, 12]}, "overlaps"),
        ({"dtype": "F32", "shape": [1], "data_offsets": [12, 16]}, "gap"),
        ({"dtype": "F32", "shape": [4], "data_offsets": [8, 24]}, "truncated"),
        ({"dtype": "F32", "shape": [3], "data_offsets": [8, 16]}, "takes 12 bytes"),
        ({"dtype": "F32", "shape": [-2], "data_offsets": [8, 16]}, "malformed"),
        ({"dtype": "Q9", "shape": [2], "data_offsets": [8, 16]}, "dtype Q9"),
    ],
)
def test_a_header_that_disagrees_with_its_file(second, cause, tmp_path):
    first = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    text = json.dumps({"a": first, "b": second}).encode()
    assert cause in header_problem(tmp_path, len(text).to_bytes(8, "little") + text + bytes(16))


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_garbled_header_is_read_within_bounds_or_refused(tmp_path_factory, edits):
    header, _ = lay_out("f", [("a", "F32", (2, 3)), ("b", "BF16", (4,))], {"format": "pt"})
    data = bytearray(header + bytes(32))
    for place, byte in edits:
        data[place] = byte
    assert header_problem(tmp_path_factory.getbasetemp(), bytes(data)) != ""


def test_side_files_that_only_stand_in_are_all_named(model, tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 11422654\n"
    (model / "tokenizer.json").write_text(pointer)
    (model / "merges.txt").symlink_to(tmp_path / "gone")
    message = refusal(model, tmp_path)
    assert "tokenizer.json: it is a Git LFS pointer" in message
    assert "merges.txt: it is a link to nothing" in message


@pytest.mark.skipif(sys.platform == "darwin", reason="its file names must be UTF-8")
def test_a_file_whose_name_is_not_text_is_left_out(model, tmp_path):
    (model / os.fsdecode(b"n\xff.txt")).write_text("notes")
    streamq.quantize(model, tmp_path / "out")
    assert not list((tmp_path / "out").glob("n*.txt"))
