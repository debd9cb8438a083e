"""What --text reads: formats, the shapes of records, and the refusals of everything else."""

import codecs
import gzip
import json
import os
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamq import InputError
from streamq.forward.texts.files import Format, TextFile, distinct_files
from streamq.forward.texts.records import KEYS, Conversation, ShapeError, parse_record
from streamq.forward.texts.rewording import written_plainly
from streamq.forward.texts.text import CALIBRATION, EVALUATION, Text

pytestmark = pytest.mark.quick

TURNS = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
SHAREGPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
FUNCTION = {"name": "add", "arguments": {"a": 1}}
AS_A_STRING = FUNCTION | {"arguments": '{"a": 1}'}
TOOL = {"type": "function", "function": {"name": "add"}}


def contents(path):
    return [record.content for record in TextFile(path).records()]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS, "id": 7, "prompt": "Why?"},
        {"messages": json.dumps(TURNS), "tools": None},
        {"messages": [*map(json.dumps, TURNS)], "tools": ""},
        {"messages": [t | {"tool_calls": None, "name": None} for t in TURNS], "tools": "[]"},
        {"messages": [t | {"content": [{"type": "image"}, {"text": t["content"]}]} for t in TURNS]},
        {"conversations": SHAREGPT, "system": ""},
        {"conversation": TURNS},
        TURNS,
        SHAREGPT,
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {"prompt": "Why?", "response": "So."},
        {"instruction": "Why?", "input": "", "output": "So.", "text": "Below is an instruction"},
        {"question": "Why?", "answer": "So."},
    ],
)
def test_each_shape_of_a_conversation_means_the_same(record):
    assert parse_record(record) == Conversation(TURNS, [])


@pytest.mark.parametrize(
    "record", ["a b", {"text": "a b"}, {"content": "a b"}, {"prompt": "a", "completion": " b"}]
)
def test_each_shape_of_a_text_means_the_same(record):
    assert parse_record(record) == "a b"


@pytest.mark.parametrize(
    ("call", "tools"),
    [
        ({"role": "assistant", "tool_calls": [{"function": FUNCTION}]}, [TOOL]),
        ({"role": "assistant", "content": None, "tool_calls": [{"function": AS_A_STRING}]}, [TOOL]),
        ({"role": "assistant", "tool_calls": json.dumps([FUNCTION])}, json.dumps([TOOL])),
        ({"role": "assistant", "function_call": AS_A_STRING}, [TOOL["function"]]),
        ({"from": "function_call", "value": json.dumps(FUNCTION)}, [json.dumps(TOOL)]),
    ],
)
def test_each_shape_of_a_tool_call_means_the_same(call, tools):
    found = parse_record(
        {"messages": [call, {"from": "observation", "value": [2]}], "tools": tools}
    )
    calls = [{"type": "function", "function": FUNCTION}]
    result = {"role": "tool", "content": "[2]"}
    assert found == ([{"role": "assistant", "content": "", "tool_calls": calls}, result], [TOOL])


_NAMES = st.sampled_from(
    [*sorted(KEYS), "role", "from", "value", "tool_calls", "function", "function_call", "name"]
)
_VALUES = st.recursive(
    st.none() | st.integers(0, 1) | st.sampled_from(["", "user", "tool", "function_call", "[1]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_NAMES, inner, max_size=4),
    max_leaves=12,
)


@given(st.lists(_VALUES, max_size=10), st.dictionaries(_NAMES, _VALUES, max_size=3))
def test_any_json_is_read_or_refused(values, changes):
    for value in [*values, [TURNS[0] | changes], {"messages": TURNS} | changes]:
        try:
            found = parse_record(value)
        except ShapeError:
            continue
        assert found is None or isinstance(found, str) or written_plainly(found)


@given(
    sizes=st.lists(st.sampled_from([0, 1, 30, 497, 498, 499, 500, 3000]), min_size=1, max_size=30),
    ending=st.sampled_from(["\n", "\r\n", "\r\n\r\n", "\n \n"]),
    mark=st.sampled_from([b"", codecs.BOM_UTF8]),
    is_ended=st.booleans(),
    name=st.sampled_from(["a.jsonl", "a.json", "a.txt", "a"]),
)
def test_each_line_is_read_once(sizes, ending, mark, is_ended, name, tmp_path_factory):
    texts = [f"{number}{'x' * size}\u2028é" for number, size in enumerate(sizes)]
    lines = ending.join(json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    path = tmp_path_factory.mktemp("text") / name
    path.write_bytes(mark + (lines + ending * is_ended).encode())
    assert sorted(contents(path)) == sorted(texts)


def test_the_first_records_are_from_all_over_a_file_that_is_not_held(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(f'{{"text": "{n:<999}"}}\n' for n in range(20_000)))
    tracemalloc.start()
    records = TextFile(path).records()
    numbers = [int(next(records).content) for _ in range(60)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert {number // 2000 for number in numbers} == set(range(10))
    assert peak < path.stat().st_size / 5


_GOOD = b'{"text": "a"}\n'


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.jsonl", codecs.BOM_UTF8 + b"\r\n \n", "holds no text"),
        ("a.jsonl", b'{"text": ""}\n{"messages": []}\n{"text": null}', "holds no text"),
        ("a", b'{"id": 1, "body": "a"}', "line 1: it has the keys id, body, .* text, .* messages"),
        ("a.jsonl", 2000 * _GOOD + b'\n{"body": "a"}', "line 2,002: it has the keys body"),
        ("a.jsonl", _GOOD + b'{"text": "a', "line 2: it is not JSON .* Mend or delete"),
        ("a.jsonl", _GOOD + b'{"text": "\xe9"}', "line 2: it is not UTF-8"),
        ("a.jsonl", _GOOD + b"[" * 100_000, "line 2: it is not JSON"),
        ("a.jsonl", b"Prose.", r"line 1: .* ends in \.txt"),
        ("a.jsonl", b'{"messages": [{"who": "me"}]}', "a message has the keys who. Give each role"),
        ("a.jsonl", b'{"text": 5}', "its text is 5. Give a string"),
        ("a.json", b'[{"text": "a"}, {"text": "b"}]', r"a JSON array.* jq -c '\.\[\]'"),
        ("a", b'[\n  {\n    "text": "a"\n  }\n]', "a JSON array"),
        ("a.txt", b'[\n  {\n    "text": "a"\n  }\n]', "a JSON array"),
        ("a.json", b'{\n  "text": "a"\n}', r"JSON over several lines.* jq -c '\.'"),
        ("a.jsonl.gz", gzip.compress(_GOOD, mtime=0), "compressed with gzip. Unpack"),
        ("a.txt", "Prose.".encode("utf-16"), "not UTF-8"),
        ("a.txt", "Prose.".encode("utf-16-le"), "not UTF-8"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:20],
)
def test_a_refusal_names_the_file_the_cause_and_the_cure(name, data, message, tmp_path):
    (path := tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}.*{message}"):
        TextFile(path).check()
        contents(path)


@pytest.mark.parametrize("text", ["[1] A note.", "{curly} prose", '"Hello"\n', "12\n", "[[Link]]"])
@pytest.mark.parametrize("name", ["a.txt", "a.md"])
def test_prose_that_looks_a_little_like_json_is_prose(text, name, tmp_path):
    (path := tmp_path / name).write_text(text)
    assert TextFile(path).format is Format.PLAIN


def test_a_pipe_can_be_read_twice():
    reading, writing = os.pipe()
    os.write(writing, _GOOD)
    os.close(writing)
    file = TextFile(f"/dev/fd/{reading}")
    assert [next(file.records()).content for _ in range(2)] == ["a", "a"]
    os.close(reading)


def test_a_file_counts_once(tmp_path):
    (tmp_path / "link").symlink_to(CALIBRATION)
    assert len(distinct_files([CALIBRATION, EVALUATION, tmp_path / "link"])) == 2


def test_names():
    assert Text(None).name == "the built-in text"
    assert Text(["data/a.jsonl", "b.txt"]).name == "a.jsonl and b.txt"
    assert Text(list("abcde")).name == "a, b and 3 more files"
    with pytest.raises(InputError, match="empty list"):
        Text([])


def test_the_built_in_texts_are_varied_and_share_nothing():
    both = [contents(path) for path in (CALIBRATION, EVALUATION)]
    for own in both:
        assert {type(each) for each in own} == {str, Conversation}
        assert any(each.tools for each in own if isinstance(each, Conversation))
    assert len({repr(each) for own in both for each in own}) == sum(map(len, both))
