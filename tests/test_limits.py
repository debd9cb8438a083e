"""Each limit refuses from the claim alone, and docs/reference/limits.md states it."""

import base64
import json
import re
import struct
from pathlib import Path

import pytest
from support.fuzzing import capped
from support.tokenizer_keys import metadata_of

import streamq
from streamq.api import inspect
from streamq.checkpoints import checkpoint, hand_written, name_search, side_files
from streamq.containers import folder, gguf_file, limits, safetensors_file
from streamq.containers.gguf_values import Value, ValueType, string
from streamq.families import user_family
from streamq.importance import imatrix_formats
from streamq.importance.imatrix import read_imatrix
from streamq.models.config import _MOST_LAYERS
from streamq.recipes import limits as recipe_limits
from streamq.targets.gguf.tokenizer import plain_lists, sentencepiece_model, vocabulary

STATED = [
    *(limits.MOST_TENSORS, limits.MOST_ELEMENTS, limits.LONGEST_NAME, _MOST_LAYERS),
    *(safetensors_file.LARGEST_HEADER, limits.MOST_DIMENSIONS),
    *(gguf_file.LARGEST_HEADER, gguf_file.MOST_DIMENSIONS, gguf_file.MOST_KEYS),
    *(gguf_file.MOST_ITEMS, gguf_file.MOST_ARRAYS, gguf_file.DEEPEST_ARRAY),
    *(imatrix_formats.LARGEST_FILE, imatrix_formats.LONGEST_ENTRY),
    *(side_files.LARGEST_CONFIG, side_files.LARGEST_INDEX, limits.MOST_JSON_ITEMS),
    *(side_files.MOST_SETTINGS, limits.DEEPEST_JSON),
    *(side_files._LARGEST, vocabulary.MOST_TOKENS, plain_lists.LONGEST_TIKTOKEN),
    *(recipe_limits.LARGEST_FILE, recipe_limits.LARGEST_NOT_JSON, hand_written.DEEPEST),
    *(recipe_limits.MOST_VALUES, recipe_limits.MOST_RULES, recipe_limits.MOST_NAMES),
    *(recipe_limits.MOST_PATTERNS, recipe_limits.LONGEST_NAME),
    *(name_search.MOST_MATCHES, name_search.TOTAL_SECONDS),
    *(name_search.LONGEST_REGEX, name_search.LARGEST_REGEX, name_search.MOST_GROUPS),
    name_search.PATTERN_SECONDS,
    *(user_family.LARGEST_FAMILY, user_family.MOST_BASES, user_family.LONGEST_SHAPE),
    folder.LARGEST_WHOLE_READ,
]


def test_the_manual_states_the_limits():
    page = (Path(__file__).parents[1] / "docs/reference/limits.md").read_text()
    rows = re.findall(r"\| ([\d,]+) ?(\w*) \|$", page, re.MULTILINE)
    units = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
    assert [int(count.replace(",", "")) * units[unit] for count, unit in rows] == STATED


def refusal(read, path, start=None, size=0):
    """The file is `start`, and then a hole up to `size`."""
    if start is not None:
        with path.open("wb") as file:
            file.write(start)
            file.truncate(max(size, len(start)))
    with pytest.raises(streamq.InputError) as caught, capped(memory=2**27):
        read(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def empty_tensors(*names, shape=(0,)):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}
    text = json.dumps(dict.fromkeys(names, entry)).encode()
    return struct.pack("<Q", len(text)) + text


def gguf_of(tensors=(), **metadata):
    header, _, size = gguf_file.lay_out({"general.architecture": string("a")} | metadata, tensors)
    return header, size


def claimed_array(kind, count):
    return gguf_of(key=Value(ValueType.ARRAY, struct.pack("<IQ", kind, count)))[0], 2**28


SOURCES = {
    "100,000,001 bytes.safetensors": (struct.pack("<Q", 10**8 + 1) + b"{ ", 2**28),
    "4,097 characters.safetensors": (empty_tensors("a" * 4097), 0),
    "33 dimensions.safetensors": (empty_tensors("a", shape=[0] * 33), 0),
    f"[0, {2**62}].safetensors": (empty_tensors("a", shape=[0, 2**62]), 0),
    "2,097,153 tensors.gguf": (struct.pack("<4sIQQ", b"GGUF", 3, 2**21 + 1, 0), 2**28),
    "65,537 metadata keys.gguf": (struct.pack("<4sIQQ", b"GGUF", 3, 0, 2**16 + 1), 2**28),
    "4,097 bytes.gguf": gguf_of(**{"a" * 4097: string("")}),
    "200,000,002 values.gguf": claimed_array(ValueType.U8, 200_000_000),
    "1,000,001 arrays.gguf": claimed_array(ValueType.ARRAY, 1_000_000),
    "16,777,216 tensors and experts.gguf": gguf_of([("blk.0.a_exps.weight", 0, (2**24, 1, 1))]),
}


@pytest.mark.parametrize("case", SOURCES)
def test_a_source_over_a_limit(case, tmp_path):
    claim, _, suffix = case.rpartition(".")
    path = tmp_path / f"model.{suffix}"
    assert f"{claim}, over the limit" in refusal(inspect, path, *SOURCES[case])


def test_too_many_tensors_in_a_file_or_in_all(tmp_path, monkeypatch):
    (tmp_path / "a.safetensors").write_bytes(empty_tensors("a", "b"))
    (tmp_path / "b.safetensors").write_bytes(empty_tensors("c", "d"))
    monkeypatch.setattr(checkpoint, "MOST_TENSORS", 3)
    assert "4 tensors, over the limit" in refusal(inspect, tmp_path)
    monkeypatch.setattr(safetensors_file, "MOST_TENSORS", 1)
    assert "a.safetensors: it has 2 tensors, over the limit" in refusal(inspect, tmp_path)


def test_too_large_a_tokenizer_is_not_just_left_out(model):
    with (model / "tokenizer.json").open("wb") as file:
        file.truncate(2**27 + 1)
    assert "over the limit of 128 MiB" in refusal(streamq.plan, model)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "jang_config.json"]
)
def test_crowded_json_is_not_parsed(name, model):
    (model / name).write_bytes(b'{"a": [%b{}]}' % (b"{}," * 3_000_000))
    assert f"{name}: it has 6,000,004 keys and values, over" in refusal(streamq.plan, model)


def test_only_a_quantization_block_may_have_an_entry_for_each_expert(model):
    entries = {f"layers.{n // 1152}.experts.{n % 1152}": {"bits": 4} for n in range(140_000)}
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"quantization": entries}))
    assert inspect(model).weights
    (model / "config.json").write_text(json.dumps(config | {"other": entries}))
    assert "apart from its quantization, it has 560," in refusal(inspect, model)


def test_a_crowded_header_is_not_parsed(tmp_path):
    text = empty_tensors("a", shape=[0] * 5_000_000)
    assert "its header has 5,000," in refusal(inspect, tmp_path / "m.safetensors", text)


def test_a_long_empty_tensor_opens(tmp_path):
    (tmp_path / "a.safetensors").write_bytes(empty_tensors("a", shape=[0, 2**31]))
    assert streamq.open(tmp_path)["a"].compute().shape == (0, 2**31)


@pytest.mark.parametrize("name", [string("\udcff"), Value(ValueType.U8, b"1")])
def test_an_architecture_must_be_a_name(name, tmp_path):
    file = gguf_of([("a", 0, (8,))], **{"general.architecture": name})
    assert "not a name" in refusal(inspect, tmp_path / "m.gguf", *file)


IMATRICES = {
    "68,719,476,737 bytes": (b"\1", 2**36 + 1),
    "268,435,456 values": (struct.pack("<iisii", 1, 1, b"a", 1, 2**28), 17 + 2**30),
    "134,217,728 values": gguf_of([("a.in_sum2", 0, (1, 2**27)), ("a.counts", 0, (1, 1))]),
    "experts": gguf_of([("a.in_sum2", 0, (2**24, 1)), ("a.counts", 0, (2**24, 1))]),
}


@pytest.mark.parametrize("claim", IMATRICES)
def test_an_imatrix_over_a_limit(claim, tmp_path):
    assert f"{claim}, over the limit" in refusal(read_imatrix, tmp_path / "i", *IMATRICES[claim])


STEPS = b'{"model": {"vocab": {}}, "normalizer": %b{}%b}' % (b'{"normalizers":[' * 32, b"]}" * 32)


@pytest.mark.parametrize(
    ("name", "data", "size", "claim"),
    [
        ("tokenizer.json", b"{}", 2**40, "tokens as its vocab_size"),
        ("tokenizer.json", STEPS, 8, "65 levels of nesting"),
        ("tokenizer.json", b"[" * (2**22 + 1), 8, "4,194,305 keys and values"),
        ("tiktoken.model", base64.b64encode(bytes(4097)) + b" 0", 8, "4,097 bytes in one token"),
        ("tokenizer.model", b"\n\3\n\1a" * 4, 8, "4 tokens or more"),
    ],
    ids=["size", "nesting", "values", "token", "pieces"],
)
def test_a_tokenizer_over_a_limit(name, data, size, claim, tmp_path, monkeypatch):
    monkeypatch.setattr(sentencepiece_model, "MOST_TOKENS", 3)
    (tmp_path / name).write_bytes(data)
    assert f"{claim}, over the limit" in refusal(lambda at: metadata_of(at, size=size), tmp_path)
