"""The `tokenizer.*` keys: special tokens, templates, and files that are odd or bad."""

import json
import subprocess
import sys

import pytest
from support.fuzzing import fuzz, mutate_bytes, mutate_json
from support.tokenizer_files import (
    CHAT_TEMPLATE,
    write_byte_bpe,
    write_gemma4,
    write_sentencepiece,
    write_tiktoken,
)
from support.tokenizer_keys import metadata_of

from streamq.containers.gguf_file import lay_out
from streamq.errors import InputError


@pytest.fixture
def bpe(tmp_path):
    return write_byte_bpe(tmp_path)


def keys_of(folder, *arguments, **options):
    metadata, warnings = metadata_of(folder, *arguments, **options)
    short = {key.removeprefix("tokenizer.").removeprefix("ggml."): v for key, v in metadata.items()}
    return {key: value.value for key, value in short.items()}, "\n".join(warnings)


def update(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.quick
def test_types_and_padding(bpe):
    keys, warnings = keys_of(bpe, size=520)
    types = dict(zip(keys["tokens"], keys["token_type"], strict=True))
    assert len(types) == 520
    assert [types[text] for text in ("a", "<|stop|>", "<think>", "[PAD519]")] == [1, 3, 4, 5]
    assert (keys["add_bos_token"], keys["add_eos_token"], warnings) == (True, False, "")


def test_a_vocabulary_larger_than_the_model(bpe):
    size = keys_of(bpe)[0]["tokens"].index("<think>")
    assert "'<think>', lie beyond" in keys_of(bpe, size=size)[1]
    with pytest.raises(InputError, match="only 300 tokens"):
        keys_of(bpe, size=300)


def test_gemma4_shows_its_channels(tmp_path):
    keys, _ = keys_of(write_gemma4(tmp_path))
    types = dict(zip(keys["tokens"], keys["token_type"], strict=True))
    assert [types[text] for text in ("<turn|>", "<|channel>", "<0x0A>")] == [3, 4, 6]
    assert (keys["model"], keys["bos_token_id"], keys["eos_token_id"]) == ("gemma4", 2, 1)


def test_several_eos_ids(bpe):
    (bpe / "generation_config.json").write_text('{"eos_token_id": [1, 41, 42], "pad_token_id": -1}')
    keys, warnings = keys_of(bpe, {"text_config": {"eos_token_id": [40, 9999]}})
    assert [keys[f"{role}_token_id"] for role in ("eos", "eot", "eom")] == [1, 40, 41]
    assert "padding_token_id" not in keys
    assert "9999, which is outside" in warnings
    assert f"further EOS tokens {[keys['tokens'][42]]}" in warnings
    with pytest.raises(InputError, match="eos_token_id = 'two'"):
        keys_of(bpe, {"eos_token_id": "two"})


@pytest.mark.parametrize(("name", "adds"), [("LlamaTokenizerFast", True), ("GPT2Tokenizer", False)])
def test_add_bos_counts_only_for_classes_that_heed_it(name, adds, tmp_path):
    folder = write_byte_bpe(tmp_path, "deepseek-v3")
    update(folder / "tokenizer_config.json", add_bos_token=True, tokenizer_class=name)
    keys, warnings = keys_of(folder)
    assert (keys["add_bos_token"], "does the opposite" in warnings) == (adds, not adds)


@pytest.mark.quick
def test_chat_templates(bpe):
    assert keys_of(bpe)[0]["chat_template"] == CHAT_TEMPLATE
    named = [{"name": "default", "template": "A"}, {"name": "tool-use", "template": "B"}]
    update(bpe / "tokenizer_config.json", chat_template=named)
    keys, _ = keys_of(bpe)
    assert (keys["chat_template"], keys["chat_template.tool_use"]) == ("A", "B")
    update(bpe / "tokenizer_config.json", chat_template=None)
    assert "chat_template" not in keys_of(bpe)[0]
    (bpe / "chat_template.json").write_text('{"chat_template": "C"}')
    assert keys_of(bpe)[0]["chat_template"] == "C"
    (bpe / "chat_template.jinja").write_text("D")
    (bpe / "additional_chat_templates").mkdir()
    (bpe / "additional_chat_templates/rag.jinja").write_text("E")
    keys, _ = keys_of(bpe)
    assert [keys[f"chat_template{end}"] for end in ("", "s", ".rag")] == ["D", ["rag"], "E"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{1,3}", "{1,2}"),
        ('"Isolated"', '"Contiguous"'),
        ('"normalizer": null', '"normalizer": {"type": "Lowercase"}'),
        ('"add_prefix_space": false', '"add_prefix_space": true'),
        ('"use_regex": false', '"use_regex": true'),
    ],
)
def test_an_unknown_pre_tokenizer_is_never_guessed(old, new, bpe):
    path = bpe / "tokenizer.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match="--pre-tokenizer NAME"):
        keys_of(bpe)
    keys, warnings = keys_of(bpe, pre="qwen2")
    assert (keys["pre"], warnings) == ("qwen2", "")


def test_a_doubtful_name_is_used_with_a_warning(bpe):
    assert "nearest name is 'gpt-2'" in keys_of(bpe, pre="GPT2")[1]
    assert "matches llama-bpe" in keys_of(bpe, pre="qwen2")[1]


def test_tiktoken_without_its_pattern(tmp_path):
    write_tiktoken(tmp_path)
    with pytest.raises(InputError, match="--pre-tokenizer NAME"):
        keys_of(tmp_path, without=["tokenization_kimi.py"])


def test_a_byte_may_be_spelled_as_its_character(tmp_path):
    path = write_gemma4(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text().replace("<0x01>", r"\u0001").replace("<0xFF>", "<never>"))
    assert "\x01" in keys_of(tmp_path)[0]["tokens"]
    path.write_text(path.read_text().replace("<0xE4>", "<other>"))
    with pytest.raises(InputError, match=r"1 byte.*<0xE4>"):
        keys_of(tmp_path)


def test_other_sentencepiece_models(tmp_path):
    loose = write_sentencepiece(tmp_path, remove_extra_whitespaces=True)
    assert "normalizes text" in keys_of(loose)[1]
    with pytest.raises(InputError, match=r"tokenizer\.model has no token for .* <0x00>"):
        keys_of(write_sentencepiece(tmp_path, byte_fallback=False))
    with pytest.raises(InputError, match="another kind than BPE"):
        keys_of(write_sentencepiece(tmp_path, model_type="unigram"))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("config.json", "{}", "has no tokenizer"),
        ("tokenizer.json", "", "empty"),
        ("tokenizer.json", '{"model": {"vocab"', "malformed"),
        ("tokenizer.json", '{"model": {"type": "WordPiece", "vocab": {}}}', "WordPiece"),
        ("tokenizer.model", "version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ("tokenizer.model", "IQ== 0\n", "not a whole SentencePiece"),
        ("tiktoken.model", "IQ== 0\nIg==", "line 2"),
        ("tiktoken.model", "IQ== 0\nIg== 0", "share the id 0"),
    ],
)
def test_bad_files(name, data, cause, tmp_path):
    (tmp_path / name).write_text(data)
    with pytest.raises(InputError, match=cause):
        keys_of(tmp_path)


def test_a_token_with_two_ids(bpe):
    (bpe / "added_tokens.json").write_text('{"a": 515}')
    with pytest.raises(InputError, match="'a' is both token"):
        keys_of(bpe, size=520)


def write_with_every_list(folder):
    model = json.loads((write_byte_bpe(folder) / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / "merges.txt").write_text("\n".join(map(" ".join, model["merges"])))
    (folder / "generation_config.json").write_text('{"bos_token_id": 0, "eos_token_id": [1, 5]}')
    update(
        folder / "tokenizer_config.json",
        tokenizer_class="GPT2Tokenizer",
        added_tokens_decoder={"511": {"content": "<new>", "special": True, "lstrip": False}},
        chat_template=[{"name": "default", "template": "a"}, {"name": "tools", "template": "b"}],
    )


def write_both(folder):
    write_sentencepiece(folder, files=("tokenizer.model", "tokenizer.json"))


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_byte_bpe, "tokenizer.json"),
        (write_gemma4, "tokenizer.json"),
        (write_both, "tokenizer.json"),
        (write_sentencepiece, "tokenizer.model"),
        (write_tiktoken, "tiktoken.model"),
        (write_with_every_list, "tokenizer_config.json"),
        (write_with_every_list, "generation_config.json"),
        (write_with_every_list, "vocab.json"),
        (write_with_every_list, "merges.txt"),
    ],
)
def test_damage_raises_nothing_but_input_errors(write, name, tmp_path):
    write(tmp_path)

    def attempt(data):
        (tmp_path / name).write_bytes(data)
        try:
            lay_out(metadata_of(tmp_path)[0], [])
        except InputError as error:
            assert str(tmp_path) in str(error)
            raise

    mutate = mutate_json if name.endswith(".json") else mutate_bytes
    fuzz(f"{name} of {write.__name__}", (tmp_path / name).read_bytes(), mutate, attempt, 40)


def test_no_tokenizer_library_is_imported():
    libraries = {"gguf", "sentencepiece", "tokenizers", "torch", "transformers"}
    code = f"import sys, streamq.targets.gguf.tokenizer; assert not {libraries} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_metaspace_prefix_is_warned_of(tmp_path):
    write_sentencepiece(tmp_path, files=("tokenizer.json",))
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    update(tmp_path / "tokenizer.json", normalizer=None, pre_tokenizer=step)
    keys, warnings = keys_of(tmp_path)
    assert keys["add_space_prefix"]
    assert "adds no space before a space" in warnings
