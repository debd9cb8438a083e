"""--text with a tokenizer: what is drawn, chat templates, Parquet, and jobs of earlier releases."""

import json
import shutil
import sys
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner
from generate_checkpoint import generate
from hypothesis import given, settings
from hypothesis import strategies as st
from streamed import opened
from support import tokenizer_files
from support.files import contents, manifest_of

import streamq
from streamq.api import quality
from streamq.cli.main import main
from streamq.forward import tokens
from streamq.forward.texts import template
from streamq.forward.texts.chat import Chat
from streamq.forward.texts.drawing import FROM_START, draw
from streamq.forward.texts.files import TextFile
from streamq.forward.texts.records import parse_record
from streamq.forward.texts.text import CALIBRATION, EVALUATION, Text
from streamq.planning.settings import DRAWN_TEXT

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

TURN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
ONLY_TWO_ROLES = """{{ bos_token }}{% for m in messages %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('No!') }}{% endif %}
<{{ m.role }}>{{ m.content }}{% endfor %}"""
WITH_CALLS = """{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}
{% for c in m.tool_calls %}<call>{{ ARGUMENTS }}{% endfor %}{% endfor %}"""
TEMPLATES = {
    "no tools": TURN,
    "refusing": ONLY_TWO_ROLES,
    "dropping": TURN.replace("messages", "messages if m.role in ('user', 'assistant')"),
    "parts": TURN.replace("m.content", "m.content[0].text"),
    "objects": WITH_CALLS.replace("ARGUMENTS", "c.function.arguments.items() | list"),
    "strings": WITH_CALLS.replace("ARGUMENTS", "'' + c.function.arguments"),
}
CALL = {"id": "1", "function": {"name": "add", "arguments": {"a": "ARGUMENT"}}}
CHAT = {
    "messages": [
        {"role": "system", "content": "SYSTEM"},
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "RESULT"},
        {"role": "assistant", "content": "ANSWER"},
    ],
    "tools": [{"type": "function", "function": {"name": "add", "description": "TOOL"}}],
}


class Numbers:
    """A tokenizer whose words are their own tokens."""

    bos_token_id, eos_token_id, chat_template, seen = -1, -2, None, 0

    def encode(self, text, add_special_tokens=True, verbose=True):
        ids = [int(word) for word in text.split()]
        self.seen += len(ids)
        return [self.bos_token_id] * add_special_tokens + ids


def write(path, records):
    """As the file's name says."""
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=700)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        path.write_text("\n".join(record["text"] for record in records))
    return path


def numbered(path, sizes, first=10**6):
    ends = first + np.cumsum([0, *sizes])
    texts = (" ".join(map(str, range(*ends[n : n + 2]))) for n in range(len(sizes)))
    return write(path, [{"text": text} for text in texts])


def drawn(paths, count, context, tokenizer=None):
    tokenizer = tokenizer or Numbers()
    chat = Chat(tokenizer, "model", may_write_plainly=False)
    return draw(list(map(TextFile, paths)), tokenizer, chat, count, context).sequences.tokens


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = generate(tmp_path_factory.mktemp("texts") / "model", "llama", vocabulary=1024)
    tokenizer_files.write_byte_bpe(folder)
    return folder


@pytest.fixture
def templated(source, tmp_path):
    def make(text):
        folder = shutil.copytree(source, tmp_path / "model", dirs_exist_ok=True)
        config = json.loads((folder / "tokenizer_config.json").read_text())
        (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": text}))
        return folder

    return make


def said(folder, record=CHAT):
    chat = Chat(tokens.load_tokenizer(opened(folder)[0]), "model", may_write_plainly=False)
    return chat.text_of(parse_record(record), str)


_FILES = st.tuples(
    st.sampled_from(["txt", "jsonl", "parquet"]),
    st.lists(st.sampled_from([1, 5, 15, 16, 40, 600]), min_size=1, max_size=12),
)


@settings(max_examples=150)
@given(st.lists(_FILES, min_size=1, max_size=3), st.integers(2, 3000))
def test_files_give_what_is_wanted_or_nearly_all(tmp_path_factory, files, count):
    folder, context = tmp_path_factory.mktemp("drawn"), 16
    paths = [
        numbered(folder / f"{n}.{kind}", sizes, (n + 1) * 10**6)
        for n, (kind, sizes) in enumerate(files)
    ]
    found = drawn(paths, count, context)
    words, wanted = sum(sum(sizes) for _, sizes in files), tokens.whole_sequences(count, context)
    assert min(wanted, words - context + 1) <= found.size <= wanted
    assert len(set(found[found > 0])) == (found > 0).sum()
    assert (found[:, 0] == -1).all() and (found[:, 1] != -1).all()
    assert np.array_equal(found, drawn(paths, count, context))


@pytest.mark.parametrize("kind", ["txt", "jsonl", "parquet"])
@pytest.mark.parametrize("sizes", [[50] * 4000, [2000] * 100, [200_000]], ids=len)
def test_a_large_file_is_sampled_all_over_and_hardly_tokenized(kind, sizes, tmp_path):
    found = drawn([numbered(tmp_path / f"a.{kind}", sizes)], 4096, 128, counting := Numbers())
    assert found.shape == (32, 128)
    assert set(found[found > 0] // 40_000) == set(range(25, 30))
    assert counting.seen < (1.6 if len(sizes) > 1 else 2) * found.size
    if kind != "txt" and sizes[0] == 50:
        assert (found[:, 1] % 50 == 0).mean() > 0.9


def test_files_share_alike_and_make_up_for_a_short_one(tmp_path):
    sizes = {"a.txt": [90_000], "b.jsonl": [100] * 50, "c.parquet": [30] * 3000, "d.txt": [99]}
    paths = [numbered(tmp_path / n, sizes[n], (at + 1) * 10**6) for at, n in enumerate(sizes)]
    found = drawn(paths, 6400, 64)
    assert np.bincount(found[found > 0] // 10**6)[1:] == pytest.approx([2100] * 3 + [99], rel=0.08)


def test_an_empty_file_among_others_is_refused(tmp_path):
    (empty := tmp_path / "empty.txt").write_text("\xa0")
    with pytest.raises(streamq.InputError, match=r"empty\.txt holds no text"):
        drawn([numbered(tmp_path / "a.txt", [500]), empty], 64, 16)


def test_the_switch_cuts_plain_text_as_llama_cpp_does(tmp_path, monkeypatch):
    monkeypatch.setenv(FROM_START, "1")
    found = drawn([numbered(tmp_path / "a.txt", [5000])], 64, 16)
    assert np.array_equal(found[:, 1:], (10**6 - 1 + np.arange(64)).reshape(4, 16)[:, 1:])


def test_parquet_gives_what_jsonl_gives(tmp_path):
    other = json.loads(json.dumps(CHAT).replace('"a"', '"b"'))  # Each gets the other's key as null.
    paths = [write(tmp_path / f"a.{kind}", [CHAT, other]) for kind in ("parquet", "jsonl")]
    found, expected = ([record.content for record in TextFile(p).records()] for p in paths)
    assert found == expected


def test_parquet_s_refusals(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", [{"id": 1, "body": "a"}])
    with pytest.raises(streamq.InputError, match=r"row 1: it has the keys id, body, .* messages"):
        TextFile(path).check()
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(streamq.InputError, match="does not read as Parquet"):
        TextFile(path).check()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(streamq.InputError, match=r"(?s)needs pyarrow.*install"):
        TextFile(path).check()


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_template_loses_a_turn(name, templated):
    found = said(templated(TEMPLATES[name]))
    for word in ("SYSTEM", "TOOL", "QUESTION", "ARGUMENT", "RESULT", "ANSWER", "<assistant>"):
        assert word in found
    assert ("<call>" in found) == (name in ("objects", "strings"))
    assert ("<system>" in found) == (name not in ("refusing", "dropping"))


def test_turns_out_of_order_are_mended(templated):
    turns = [{"from": who, "value": str(n)} for n, who in enumerate(["gpt", "human", "human"])]
    assert said(templated(ONLY_TWO_ROLES), turns).endswith("<user><assistant>0<user>1\n\n2")


@pytest.mark.parametrize("text", [TURN, "{{ bos_token }}" + TURN])
def test_a_conversation_has_one_start_token(text, templated, tmp_path):
    model, path = opened(templated(text))[0], write(tmp_path / "a.jsonl", [CHAT["messages"][:2]])
    expected = tokens.load_tokenizer(model).encode("<system>SYSTEM<user>QUESTION")
    assert Text(path).sequences(model, 512).tokens.tolist() == [expected]


def test_every_day_is_the_same_to_a_template(templated):
    dates = "{{ strftime_now('%d %b %Y') + strftime_now(', %B %-d, %H:%M') }} "
    folder = templated("{% if strftime_now is defined %}" + dates + "{% endif %}" + TURN)
    assert said(folder).startswith("12 Nov 2025, November 12, 10:30 <system>")


@pytest.mark.parametrize(
    "attack",
    [
        "{{ cycler.__init__.__globals__.os.system('touch FILE') }}",
        "{{ raise_exception.__globals__.__builtins__.open('FILE', 'w') }}",
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{% include '/dev/null' %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% broken",
    ],
)
def test_a_hostile_template_does_nothing(attack, templated, tmp_path, monkeypatch):
    monkeypatch.setattr(template, "MOST_STEPS", 10_000)
    model = opened(templated(attack.replace("FILE", str(tmp_path / "proof")) + TURN))[0]
    with pytest.raises(streamq.InputError, match=r"line 1 is a conversation.* fails on it"):
        Text(write(tmp_path / "a.jsonl", [CHAT])).sequences(model, 512)
    assert Text(None).sequences(model, 4096).tokens.size == 4096
    assert not (tmp_path / "proof").exists()


@pytest.mark.parametrize("text", [None, ONLY_TWO_ROLES], ids=["none", "refusing"])
def test_the_built_in_texts_give_all_that_they_have_to_any_model(text, templated):
    model = opened(templated(text))[0]
    for path, least in ((CALIBRATION, 32_768), (EVALUATION, 8192)):
        found, warnings = (own := Text(None, path)).sequences(model, 2**20, least)
        assert found.size >= least and not warnings
        assert bool(own.notes) == (text is None)
    (warning,) = Text(None, EVALUATION, has_count=True).sequences(model, 2**20).warnings
    assert warning.startswith("The built-in text gives only")


def test_a_short_text_is_a_warning_and_below_the_least_an_error(source, tmp_path):
    text, model = Text(numbered(tmp_path / "a.txt", [9])), opened(source)[0]
    assert "a.txt gives only" in text.sequences(model, 4096).warnings[0]
    with pytest.raises(streamq.InputError, match=r"a\.txt gives only .* at least 512. Give"):
        text.sequences(model, 4096, least=512)


@pytest.mark.parametrize("command", ["quantize {} out", "calibrate {} out.gguf", "eval {0} {0}"])
def test_conversations_need_a_template_before_any_work(command, templated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbered(tmp_path / "a.txt", [500]), write(tmp_path / "b.jsonl", [CHAT])
    words = [*command.format(templated(None)).split(), "--text", "a.txt", "--text", "b.jsonl"]
    ending = CliRunner().invoke(main, words)
    assert ending.exit_code == 2
    assert "b.jsonl, line 1 is a conversation" in ending.stderr
    assert "has no chat template. Give plain text" in ending.stderr
    assert not list(tmp_path.glob("out*"))


def test_each_command_runs_on_several_texts_or_none(source, tmp_path):
    def result(*words):
        ending = CliRunner().invoke(main, [*map(str, words), "--tokens", "64", "--json"])
        return json.loads(ending.stdout)

    a, b = numbered(tmp_path / "a.txt", [500]), write(tmp_path / "b.parquet", [CHAT])
    for options, name in (([], "the built-in text"), (["--text", a, "--text", b], f"{a} and {b}")):
        for command in (["calibrate", source, tmp_path / "i.gguf"], ["eval", source, source]):
            found = result(*command, *options)
            assert (found["text"], found["tokens"], found["warnings"]) == (name, 64, [])
    assert result("plan", source, "--text", a, "--text", b)["method"] == "tune"
    assert result("plan", source, "--method", "tune")["method"] == "tune"


def stop_in(name):
    def progress(stage, done, total):
        if stage == name and 0 < done < total:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("kind", ["txt", "jsonl"])
def test_a_tuning_on_a_text_s_first_tokens_keeps_them(kind, source, tmp_path, monkeypatch):
    """A release read JSONL as plain text."""
    text = numbered(tmp_path / f"a.{kind}", [50] * 100)
    options = {"text": text, "iters": 1, "tokens": 1024, "workers": 1}
    run, whole, output = (
        partial(streamq.quantize, source, **options),
        tmp_path / "a",
        tmp_path / "b",
    )
    with monkeypatch.context() as release:
        release.setattr(Text, "sequences", Text.first_sequences)
        release.setattr(Text, "is_drawn_from_start", lambda *_: True)
        released = run(whole).fingerprint
        with pytest.raises(KeyboardInterrupt):
            run(output, progress=stop_in("tuning"))
    assert run(output).fingerprint == released and contents(output) == contents(whole)
    assert run(whole).already_finished
    repeated = partial(streamq.plan, source, recipe=output / "streamq-manifest.json")
    assert repeated(text=text).fingerprint == released
    with pytest.raises(streamq.InputError, match="Give its --text"):
        repeated()

    new = run(output, restart=True).fingerprint
    assert new != released and DRAWN_TEXT in manifest_of(output)["settings"]["updates"]
    assert run(output).already_finished and repeated(text=text).fingerprint == new
    assert streamq.verify(output, source=source).ok


@pytest.mark.parametrize("kind", ["txt", "jsonl", None])
def test_a_calibration_on_first_or_random_tokens_keeps_them(kind, source, tmp_path, monkeypatch):
    def as_released(_, given, model, count, context):
        if given.is_built_in:
            return quality.Sample(tokens.random_sequences(model, count, context), None)
        return quality.Sample(given.first_sequences(model, count, context), given)

    text = kind and numbered(tmp_path / f"a.{kind}", [50] * 100)
    run = partial(quality.calibrate, source, text=text, tokens=96, context=32)
    whole, output = tmp_path / "whole.gguf", tmp_path / "out.gguf"
    with monkeypatch.context() as release:
        release.setattr(quality, "_to_calibrate_on", as_released)
        run(whole)
        with pytest.raises(KeyboardInterrupt):
            run(output, progress=stop_in("calibrate"))
    resumed = run(output)
    assert (resumed.layers_resumed, resumed.text) == (1, text and str(text))
    assert output.read_bytes() == whole.read_bytes()
    assert run(output).text and output.read_bytes() != whole.read_bytes()
