"""llama-tokenize, on a file of our keys and no weights, against the source's own tokenizer."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download, list_repo_files
from support import current_llama_cpp
from support.current_llama_cpp import needs_current_llama_cpp, source_text
from support.tokenizer_files import (
    NEWER_SPLITS,
    SPLITS,
    TEXTS,
    write_byte_bpe,
    write_gemma4,
    write_sentencepiece,
    write_tiktoken,
)
from support.tokenizer_keys import metadata_of
from tokenizers import Regex, Tokenizer, pre_tokenizers

from streamq.containers.gguf_file import lay_out
from streamq.containers.gguf_values import string
from streamq.targets.gguf.tokenizer.pre_tokenizers import KNOWN_NAMES

pytestmark = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp")

TEXT = "\n".join(TEXTS.values())
# Where llama.cpp, or for the first two only an older one, approximates a pattern: it ends words at
# combining marks, and its Kimi does not end them at a capital. No key of ours can change that.
APPROXIMATED = {
    "gpt-4o": [TEXTS["marks"]],
    "tekken": [TEXTS["marks"]],
    "kimi-k2": [TEXTS["marks"], " aB"],
}


def text_for(kind):
    text = TEXT
    for part in APPROXIMATED.get(kind, []):
        text = text.replace(part, "")
    return text


def llama_tokens(metadata, text, tmp_path):
    model, prompt = tmp_path / "vocabulary.gguf", tmp_path / "prompt.txt"
    model.write_bytes(lay_out({"general.architecture": string("llama"), **metadata}, [])[0])
    prompt.write_bytes(text.encode())
    command = ["llama-tokenize", "-m", model, "-f", prompt, "--ids", "--no-escape"]
    done = subprocess.run(command, capture_output=True, errors="replace", timeout=60)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def assert_agrees(folder, tmp_path, pre, text=TEXT, **options):
    metadata, warnings = metadata_of(folder, **options)
    assert (metadata["tokenizer.ggml.pre"].value, warnings) == (pre, [])
    source = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for token in source.get_added_tokens_decoder().values():
        text += f"{token.content}a {token.content} b"
    assert llama_tokens(metadata, text, tmp_path) == source.encode(text).ids


@pytest.mark.parametrize(
    ("name", "pre", "without"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm", []),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt-2", []),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt-2", ["tokenizer.json"]),
    ],
)
def test_published_tokenizers(name, pre, without, tmp_path):
    wanted = [
        file for file in list_repo_files(name) if re.fullmatch(r"\w+\.json|merges\.txt", file)
    ]
    [folder] = {Path(hf_hub_download(name, file)).parent for file in wanted}
    config = json.loads((folder / "config.json").read_text())
    assert_agrees(folder, tmp_path, pre, config=config, size=config["vocab_size"], without=without)


@pytest.mark.parametrize("kind", SPLITS)
def test_each_byte_bpe(kind, tmp_path):
    folder = write_byte_bpe(tmp_path / "source", kind)
    assert_agrees(folder, tmp_path, kind, text_for(kind), size=544)


@needs_current_llama_cpp
@pytest.mark.parametrize("kind", NEWER_SPLITS)
def test_each_newer_byte_bpe(kind, tmp_path):
    folder = write_byte_bpe(tmp_path / "source", kind)
    assert_agrees(folder, tmp_path, kind, size=544)


@needs_current_llama_cpp
def test_the_names_that_llama_cpp_loads():
    names = re.findall(r'tokenizer_pre == "(.+?)"', source_text("src/llama-vocab.cpp"))
    assert set(KNOWN_NAMES) == set(names)


@pytest.mark.parametrize("kind", APPROXIMATED)
def test_where_llama_cpp_cuts_words_otherwise_no_text_is_lost(kind, tmp_path):
    folder = write_byte_bpe(tmp_path / "source", kind)
    source = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in APPROXIMATED[kind]:
        tokens = llama_tokens(metadata_of(folder)[0], text, tmp_path)
        is_exact = bool(current_llama_cpp.FOLDER) and kind != "kimi-k2"
        assert (tokens == source.encode(text).ids) == is_exact
        assert source.decode(tokens) == text


def test_the_texts_tell_the_pre_tokenizers_apart(tmp_path):
    folder = write_byte_bpe(tmp_path / "source", "gpt-2")
    names = [name for name in SPLITS if name not in ("dbrx", "chatglm-bpe")]  # As Llama 3's.
    results = {}
    for name in names:
        tokens = llama_tokens(metadata_of(folder, pre=name)[0], TEXT, tmp_path)
        assert results.setdefault(tuple(tokens), name) == name


def test_gemma4(tmp_path):
    assert_agrees(write_gemma4(tmp_path / "source"), tmp_path, "gemma4")


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_from_either_file_or_both(prefix, tmp_path):
    files = "tokenizer.model", "tokenizer.json"
    folder = write_sentencepiece(tmp_path / "source", files=files, add_dummy_prefix=prefix)
    assert_agrees(folder, tmp_path, "default")
    assert_agrees(folder, tmp_path, "default", without=["tokenizer.model"])
    metadata, warnings = metadata_of(folder, without=["tokenizer.json"])
    source = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert llama_tokens(metadata, TEXT, tmp_path) == source.encode(TEXT, add_bos=True)
    assert not warnings


def tiktoken_word(word, ranks):
    parts = [bytes([byte]) for byte in word]
    while joins := [
        (ranks[parts[at] + parts[at + 1]], at)
        for at in range(len(parts) - 1)
        if parts[at] + parts[at + 1] in ranks
    ]:
        at = min(joins)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return [ranks[word]] if word in ranks else [ranks[part] for part in parts]


def test_tiktoken(tmp_path):
    ranks, pattern = write_tiktoken(tmp_path / "source")
    metadata, warnings = metadata_of(tmp_path / "source")
    assert (metadata["tokenizer.ggml.pre"].value, warnings) == ("kimi-k2", [])
    text = text_for("kimi-k2")
    words = pre_tokenizers.Split(Regex(pattern), "isolated").pre_tokenize_str(text)
    expected = [token for word, _ in words for token in tiktoken_word(word.encode(), ranks)]
    assert llama_tokens(metadata, text + "[EOS]", tmp_path) == [*expected, len(ranks) + 1]
