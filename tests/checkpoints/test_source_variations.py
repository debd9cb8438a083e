"""Configs, indexes and folders as editors and downloads leave them, for every target."""

import json
import os
import shutil

import pytest
from support.config_spellings import as_version_5, nested
from support.files import INDEX, contents, edit_json
from support.targets import TARGETS, convert, every_target, plan_for, tiny_model

import streamq
from streamq.checkpoints import side_files
from streamq.checkpoints.side_files import side_files_in
from streamq.containers.folder import FileStat
from streamq.containers.limits import DEEPEST_JSON

CONFIG = "config.json"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("clean") / "source", layers=1, shard_size=1_000_000)


@pytest.fixture(scope="module")
def clean_plans(clean):
    return {target: plan_for(target, clean) for target in TARGETS}


@pytest.fixture
def source(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "source")


def rewritten(change, names=(CONFIG, INDEX), encoding="utf-8"):
    def rewrite(source):
        for name in names:
            (source / name).write_bytes(change((source / name).read_text()).encode(encoding))

    return rewrite


def saved_as(encoding):
    return rewritten(lambda text: text.replace("\n", "\r\n"), encoding=encoding)


def in_index(change):
    return lambda source: edit_json(source / INDEX, change)


def in_config(**changes):
    return lambda source: edit_json(source / CONFIG, lambda config: config.update(changes))


def with_prefix(prefix):
    return rewritten(lambda text: text.replace('"model-0', json.dumps(f"{prefix}model-0")[:-1]))


def in_subfolder(source):
    (source / "weights").mkdir()
    for shard in source.glob("*.safetensors"):
        shard.rename(source / "weights" / shard.name)
    with_prefix("weights\\")(source)


def littered(source):
    for name in [".DS_Store", *(f"._{file.name}" for file in source.iterdir())]:
        (source / name).write_bytes(b"\0\5\26\7")
    shutil.copy(shard := next(source.glob("model*.safetensors")), f"{shard}.incomplete")
    (source / "model.gguf").symlink_to("nothing")
    (source / ".cache/huggingface").mkdir(parents=True)


SAME_JOB = {
    **{name: saved_as(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")},
    "no spaces": rewritten(lambda text: "".join(text.split())),
    "tabs and blank lines": rewritten(lambda text: f"\n {text}\n\n".replace("  ", "\t")),
    "a key twice": rewritten(lambda text: '{"model_type": "earlier",' + text[1:]),
    "an index in another order": rewritten(
        lambda text: json.dumps(json.loads(text), sort_keys=True), [INDEX]
    ),
    "no metadata": in_index(lambda index: index.pop("metadata")),
    "null metadata": in_index(lambda index: index.update(metadata=None)),
    "odd sizes": in_index(lambda index: index.update(metadata={"total_size": float("nan")})),
    "./": with_prefix("./"),
    ".\\": with_prefix(".\\"),
    "a subfolder": in_subfolder,
    "litter": littered,
    "litter, no index": lambda source: (littered(source), (source / INDEX).unlink()),
    "a private path": in_config(_name_or_path="C:\\Users\\é"),
}
SAME_TENSORS = {
    "keys in another order": rewritten(lambda text: json.dumps(json.loads(text), sort_keys=True)),
    "nulls": in_config(rope_scaling=None, quantization_config=None, text_config=None),
    "an integer for a float": in_config(rope_theta=10000),
    "a number for a flag": in_config(tie_word_embeddings=0),
    "infinity": in_config(time_step_limit=[0, float("inf")]),
    "a dtype in capitals": in_config(torch_dtype="torch.BFloat16"),
}


@pytest.mark.parametrize("variation", SAME_JOB | SAME_TENSORS)
def test_a_variation_gives_the_clean_plan(variation, source, clean_plans):
    (SAME_JOB | SAME_TENSORS)[variation](source)
    for target, expected in clean_plans.items():
        plan = plan_for(target, source)
        assert (plan.groups, plan.files, plan.warnings) == (expected.groups, expected.files, [])
        assert variation in SAME_TENSORS or plan.fingerprint == expected.fingerprint


@pytest.mark.parametrize("name", [CONFIG, INDEX])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b'{"a": 1,\n}', "not valid JSON.*line [12]"),
        (b'{"a": "caf\xe9"}', "neither UTF-8 nor UTF-16, at byte 10"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"[]", "not a JSON object"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "nested more than 64"),
        (b"[" * 100_000, "nested more than 64"),
        (b'{"a": ' + b"9" * 5000 + b"}", "not valid JSON"),
    ],
    ids=range(8),
)
def test_a_file_that_is_not_json_is_named(name, data, cause, source):
    (source / name).write_bytes(data)
    for target in TARGETS:
        with pytest.raises(streamq.InputError, match=f"{name}: .*{cause}"):
            plan_for(target, source)


@pytest.mark.parametrize("given", [None, {}, [], {"a": None}, {"a": ["f"]}])
def test_an_index_without_a_map_is_named(given, source):
    edit_json(source / INDEX, lambda index: index.update(weight_map=given))
    with pytest.raises(streamq.InputError, match="has no weight_map"):
        streamq.plan(source)


def test_the_limits_hold_at_their_edges(source):
    depth = DEEPEST_JSON - 1
    in_config(deep=json.loads("[" * depth + "]" * depth))(source)
    assert all(plan_for(target, source).weights for target in TARGETS)
    os.truncate(source / CONFIG, side_files.LARGEST_CONFIG + 1)
    os.truncate(source / INDEX, side_files.LARGEST_INDEX + 1)
    with pytest.raises(streamq.InputError, match=r"(?s)limit is 256 MiB.*limit is 64 MiB"):
        streamq.plan(source)


@every_target
def test_every_spelling_of_a_config_gives_the_same_weights(target, source, tmp_path):
    outputs = []
    for respell in (lambda config: config.update(rope_theta=777.0), as_version_5, nested):
        edit_json(source / CONFIG, respell)
        convert(target, source, output := tmp_path / str(len(outputs)))
        outputs.append({n: data for n, data in contents(output).items() if n.startswith("model")})
    assert outputs[0] == outputs[1] == outputs[2] != {}


def test_a_file_url_is_decoded(clean, tmp_path):
    source = shutil.copytree(clean, tmp_path / "my model [é]")
    convert("bf16", source.as_uri(), (tmp_path / "my output").as_uri())
    assert (tmp_path / "my output" / CONFIG).exists()


def test_a_tensor_file_needs_no_sound_tokenizer(clean, source):
    (source / "tokenizer_config.json").write_text("")
    found, expected = (streamq.plan(each, to="safetensors") for each in (source, clean))
    assert found.fingerprint == expected.fingerprint


def test_of_side_files_that_differ_only_in_case_the_usual_one_is_kept():
    names = ["Tokenizer.json", "tokenizer.json", "license", "LICENSE", "A.py", "a.py", "B.py"]
    names += ["\N{LATIN SMALL LETTER E WITH ACUTE}.txt", "e\N{COMBINING ACUTE ACCENT}.txt"]
    for listing in (names, names[::-1]):
        kept = side_files_in(dict.fromkeys(listing, FileStat(1)))
        assert kept.keys() == {"tokenizer.json", "LICENSE", "a.py", "B.py", names[-1]}
