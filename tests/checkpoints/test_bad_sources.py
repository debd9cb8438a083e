import json
import os
import re
import shutil
import sys

import numpy as np
import pytest
from generate_checkpoint import generate
from safetensors.numpy import save_file
from support.files import INDEX, contents, edit_json, edit_tensors, looks_finished, manifest_of
from support.fuzzing import fuzz, mutate_bytes
from support.targets import KEEPING_NAMES, convert, every_target, plan_for, tiny_model

import streamq
from streamq.containers.local_folder import LocalFolder
from streamq.containers.safetensors_file import lay_out, read_header
from streamq.engine import tasks

pytestmark = pytest.mark.quick

EXPERT = "model.layers.1.mlp.experts.10.up_proj.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12345\n"
BAD_ENTRIES = [
    ({"dtype": "F32", "shape": [2], "data_offsets": [4, 12]}, "overlaps"),
    ({"dtype": "F32", "shape": [1], "data_offsets": [12, 16]}, "gap"),
    ({"dtype": "F32", "shape": [4], "data_offsets": [8, 24]}, "truncated"),
    ({"dtype": "F32", "shape": [3], "data_offsets": [8, 16]}, "takes 12 bytes"),
    ({"dtype": "F32", "shape": [-2], "data_offsets": [8, 16]}, "malformed"),
    ({"dtype": "Q9", "shape": [2], "data_offsets": [8, 16]}, "dtype Q9"),
]


def refusal(source, tmp_path, **options):
    with pytest.raises(streamq.InputError) as caught:
        streamq.quantize(source, tmp_path / "out", **options)
    assert not looks_finished(tmp_path / "out")
    return str(caught.value)


def refusal_by(target, source, tmp_path):
    """Before any work."""
    with pytest.raises(streamq.InputError) as caught:
        convert(target, source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    return str(caught.value)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("clean") / "model", shard_size=400_000)


@pytest.fixture
def source(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / clean.name)  # A GGUF header has the name.


def shards_of(source):
    return sorted(source.glob("*.safetensors"))


@every_target
def test_every_bad_file_is_named_at_once(target, source, tmp_path):
    short, pointer, empty, gone, folder, link, partial, hollow, renamed = shards_of(source)[:9]
    size = short.stat().st_size
    os.truncate(short, size - 1)
    for file in (pointer, source / "config.json", source / INDEX, source / "vocab.json"):
        file.write_text(POINTER)
    empty.write_bytes(b"")
    for file in (gone, folder, link):
        file.unlink()
    folder.mkdir()
    for file in (link, source / "notes.txt"):
        file.symlink_to(tmp_path / "nothing")
    partial.rename(f"{partial}.incomplete")
    (source / f"{hollow.name}.aria2").touch()
    renamed.rename(source / renamed.name.upper())
    os.truncate(source / "tokenizer.json", 1000)
    os.truncate(source / "tokenizer_config.json", 0)
    is_pointer = (
        f"a Git LFS pointer (run `git lfs pull`): expected 12,345 bytes, found {len(POINTER)}"
    )
    causes = {
        short.name: f"truncated: expected {size:,} bytes, found {size - 1:,}",
        **dict.fromkeys((pointer.name, "config.json", INDEX, "vocab.json"), is_pointer),
        **dict.fromkeys((empty.name, "tokenizer_config.json"), "empty"),
        **dict.fromkeys((link.name, "notes.txt"), "a link to nothing"),
        gone.name: "missing",
        folder.name: "a folder",
        partial.name: f"missing, and {partial.name}.incomplete is an unfinished download",
        "tokenizer.json": "truncated",
    }
    if not renamed.exists():  # A Mac's file names ignore case.
        causes[renamed.name] = f"missing, but {renamed.name.upper()} differs only in case"
    message = refusal_by(target, source, tmp_path)
    assert [name for name, cause in causes.items() if f"{name}: it is {cause}" not in message] == []
    assert f"{hollow.name}: its download is unfinished" in message


def test_a_missing_shard_is_noticed_with_no_index_and_no_family(model, tmp_path):
    (model / INDEX).unlink()
    gone = sorted(model.glob("*.safetensors"))[-1]
    gone.unlink()
    assert f"{gone.name}: it is missing" in refusal(model, tmp_path, to="safetensors")


@every_target
def test_index_and_headers_are_compared_both_ways(target, source, tmp_path):
    omitted, gone, other = (shard.name for shard in shards_of(source)[:3])
    (source / gone).unlink()
    files = json.loads((source / INDEX).read_text())["weight_map"]
    kept = {name: file for name, file in files.items() if file != omitted} | {"ghost": other}
    edit_json(source / INDEX, lambda index: index.update(weight_map=kept))
    assert re.findall(r"- (.*?)(?:,.*)?\n", refusal_by(target, source, tmp_path)) == [
        f"{gone}: it is missing",
        f"{other}: it lacks ghost",
        *(f"{omitted}: it holds {name}" for name, file in files.items() if file == omitted),
    ]


@every_target
def test_an_index_cannot_leave_the_folder(target, source, tmp_path):
    for path in ("../x", "/x", "..\\x", "C:\\x", "a/../../x", "\0", "\ud800"):
        (source / INDEX).write_text(json.dumps({"weight_map": {"a": f"{path}.safetensors"}}))
        assert "outside the model's folder" in refusal_by(target, source, tmp_path)


@every_target
def test_a_second_copy_is_ignored_with_an_index_and_refused_without(
    target, source, clean, tmp_path
):
    shutil.copy(shards_of(source)[0], source / "consolidated.safetensors")
    plan = plan_for(target, source)
    assert plan.warnings == ["Ignored consolidated.safetensors, which the index does not name."]
    assert plan.fingerprint == plan_for(target, clean).fingerprint
    (source / INDEX).unlink()
    assert "also in another file" in refusal_by(target, source, tmp_path)


@every_target
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("pytorch_model.bin", "save_pretrained"),
        ("model.safetensors.incomplete", "incomplete is an unfinished download"),
        ("MODEL.SAFETENSORS", "in lower case"),
        ("fp16/model.safetensors", "has some in fp16."),
        ("snapshots/0a1b/model.safetensors", "has some in snapshots/0a1b."),
        ("._model.safetensors", "has no .safetensors"),
    ],
)
def test_a_folder_without_weights_says_what_it_holds(file, cause, target, tmp_path):
    (tmp_path / "m" / file).parent.mkdir(parents=True)
    (tmp_path / "m" / file).write_bytes(b"x")
    assert cause in refusal_by(target, tmp_path / "m", tmp_path)


def test_a_missing_source(tmp_path):
    assert "no such file or folder" in refusal(tmp_path / "nothing", tmp_path)


@every_target
def test_an_adapter_is_not_taken_for_a_model(target, source, tmp_path):
    lora = {
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": np.ones((8, 256), "f")
    }
    save_file(lora, source / "adapter_model.safetensors")
    (source / "adapter_config.json").write_text("{}")
    warnings = " ".join(plan_for(target, source).warnings)
    assert "Ignored adapter_model.safetensors" in warnings
    assert ("copied without its adapter" in warnings) == (target in KEEPING_NAMES)
    for stripped in ([source / INDEX], shards_of(source)[1:], [source / "config.json"]):
        for file in stripped:
            file.unlink()
        assert "is a LoRA adapter" in refusal_by(target, source, tmp_path)


@every_target
def test_one_file_works_with_a_config_or_says_that_it_needs_one(target, source, clean, tmp_path):
    edit_tensors(source, lambda tensors: None)
    convert(target, source / "model.safetensors", source / "inside")
    convert(target, clean, tmp_path / "whole")
    assert contents(source / "inside") == contents(tmp_path / "whole")
    (source / "config.json").rename(source / "Config.JSON")
    if target == "bf16":
        [message] = convert(target, source / "model.safetensors", tmp_path / "out").warnings
    else:
        assert "--to safetensors" in (
            message := refusal_by(target, source / "model.safetensors", tmp_path)
        )
    assert re.search(r"has no config\.json.*Config\.JSON differs only in case", message)


@every_target
def test_one_shard_is_not_taken_for_the_model(target, clean, tmp_path):
    shard, *others = shards_of(clean)
    if target == "bf16":
        [message] = plan_for(target, shard).warnings
    else:
        message = refusal_by(target, shard, tmp_path)
    assert f"is one of {1 + len(others)} shards" in message


@every_target
def test_a_missing_or_empty_weight_is_noticed(target, source, tmp_path):
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    for change in (lambda t: t.update({name: t[name][:0]}), lambda t: t.pop(name)):
        edit_tensors(source, change)
        if target in KEEPING_NAMES:
            assert re.match(
                "Layer 1 .* fill the rest at random", plan_for(target, source).warnings[0]
            )
        else:
            assert name in refusal_by(target, source, tmp_path)


@every_target
def test_a_bad_header_is_refused_before_any_work(target, source, tmp_path):
    shard, first = shards_of(source)[0], {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    for second, cause in BAD_ENTRIES:
        text = json.dumps({"a": first, "b": second}).encode()
        shard.write_bytes(len(text).to_bytes(8, "little") + text + bytes(16))
        assert re.search(f"{shard.name}: .*{cause}", refusal_by(target, source, tmp_path))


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
        ({"num_hidden_layers": 10**9}, "from 1 to 10,000"),
        ({"num_hidden_layers": 9000}, "is missing"),
        ({"rope_scaling": 4}, "rope_scaling is 4"),
        ({"rms_norm_eps": "1e-6"}, "rms_norm_eps is '1e-6', but must be a number"),
        ({"rope_theta": "high"}, "rope_theta is 'high'"),
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
        ({"norm_topk_prob": "false"}, "must be true or false"),
        ({"mlp_only_layers": 0}, "mlp_only_layers is 0"),
    ],
)
def test_a_bad_config_is_explained(change, cause, model, tmp_path):
    edit_json(model / "config.json", lambda config: config.update(change))
    assert cause in refusal(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "position", "value"),
    [(EXPERT, (63, 5), np.nan), (EXPERT, (0, 0), -np.inf), ("model.norm.weight", (9,), np.inf)],
)
def test_a_non_finite_weight_is_placed_and_the_job_can_go_on(
    name, position, value, model, shared_model, small_pieces, tmp_path
):
    edit_tensors(model, lambda tensors: tensors[name].__setitem__(position, value))
    assert f"model.safetensors: {name} holds {value} at {list(position)}" in refusal(
        model, tmp_path
    )
    with pytest.raises(streamq.InputError, match=f"holds {value} at"):
        streamq.quantize(model, tmp_path / "plain", method="rtn")
    for output in ("plain", "unbroken"):
        streamq.quantize(shared_model, tmp_path / output, method="rtn")
    weights = "model.safetensors"
    assert contents(tmp_path / "plain")[weights] == contents(tmp_path / "unbroken")[weights]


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


def test_a_garbled_header_is_read_within_bounds_or_refused(tmp_path):
    def attempt(data):
        (tmp_path / "f").write_bytes(data)
        tensors = read_header(LocalFolder(tmp_path), "f", len(data)).tensors
        assert all(0 < tensor.offset <= len(data) - tensor.size for tensor in tensors)

    header, _ = lay_out("f", [("a", "F32", (2, 3)), ("b", "BF16", (4,))], {"format": "pt"})
    fuzz("header", header + bytes(32), mutate_bytes, attempt, 400)


@pytest.mark.skipif(sys.platform == "darwin", reason="its file names must be UTF-8")
def test_a_file_whose_name_is_not_text_is_left_out(model, tmp_path):
    (model / os.fsdecode(b"n\xff.txt")).write_text("notes")
    streamq.quantize(model, tmp_path / "out")
    assert not list((tmp_path / "out").glob("n*.txt"))
