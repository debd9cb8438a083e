"""Chooses among a model's tokenizer files, and assembles their keys and the chat templates'."""

import re
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from streamq.checkpoints.side_files import TEMPLATE_FOLDERS
from streamq.containers.gguf_values import Value, boolean, f32s, i32s, string, strings
from streamq.errors import InputError
from streamq.targets.gguf.tokenizer import plain_lists, pre_tokenizers
from streamq.targets.gguf.tokenizer.files import NamedTemplate, TokenizerFiles
from streamq.targets.gguf.tokenizer.sentencepiece_model import SENTENCEPIECE, read_sentencepiece
from streamq.targets.gguf.tokenizer.special_tokens import special_metadata
from streamq.targets.gguf.tokenizer.tokenizer_json import TOKENIZER_JSON, read_tokenizer_json
from streamq.targets.gguf.tokenizer.vocabulary import (
    BYTE_TOKENS,
    MOST_TOKENS,
    TokenType,
    Vocabulary,
)

_NO_SCORE = -1000.0  # For tokens that no merge makes.
_TEMPLATE = "tokenizer.chat_template"
# UTF-8 uses no others, and a space is respelled.
_BYTES_OF_TEXT = (*range(0x20), *range(0x21, 0xC0), *range(0xC2, 0xF5))


def tokenizer_metadata(
    read: Callable[[str], bytes | None],
    names: Collection[str],
    config: dict[str, Any],
    vocab_size: int,
    pre: str | None,
    place: str,
    model: str | None = None,
) -> tuple[dict[str, Value], list[str]]:
    """Every `tokenizer.*` key, and warnings.

    `read` gives any of the side files in `names`, `vocab_size` is the number of rows in the
    embedding, `pre` is the user's name for the pre-tokenizer, and `place` is for messages.
    `model` is llama.cpp's kind of tokenizer, if the family names one.
    """
    files = TokenizerFiles(read, names, place)
    files.refuse_excess("config.json", vocab_size, MOST_TOKENS, "tokens as its vocab_size")
    vocabulary = _vocabulary(files, gemma4=model == "gemma4")
    vocabulary.fit(vocab_size, files)
    if vocabulary.model == "gpt2":
        pre = pre_tokenizers.choose(vocabulary.pre, pre, vocabulary.file, files)
    else:
        if pre is not None:
            files.warnings.append("--pre-tokenizer has no effect: it is only for a byte BPE.")
        _refuse_unspellable_bytes(vocabulary, files)
        pre = "gemma4" if vocabulary.model == "gemma4" else "default"

    ids = range(vocab_size)
    keys = {
        "model": string(vocabulary.model),
        "pre": string(pre),
        "tokens": strings(map(vocabulary.tokens.__getitem__, ids)),
        "token_type": i32s(vocabulary.types.get(index, TokenType.NORMAL) for index in ids),
        "add_space_prefix": boolean(vocabulary.space_prefix),
    }
    if vocabulary.scores is not None:
        keys["scores"] = f32s(vocabulary.scores.get(index, _NO_SCORE) for index in ids)
    if vocabulary.merges is not None:
        keys["merges"] = strings(vocabulary.merges)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata |= special_metadata(vocabulary, files, config) | _template_metadata(files)
    return metadata, list(dict.fromkeys(files.warnings))


def _refuse_unspellable_bytes(vocabulary: Vocabulary, files: TokenizerFiles) -> None:
    """llama.cpp has no unknown token: it spells what the vocabulary lacks in bytes, or aborts."""
    tokens = set(vocabulary.tokens.values())
    absent = [
        BYTE_TOKENS[byte]
        for byte in _BYTES_OF_TEXT
        if BYTE_TOKENS[byte] not in tokens and not (byte < 0x80 and chr(byte) in tokens)
    ]
    if absent:
        raise InputError(
            f"{files.locate(vocabulary.file)} has no token for {len(absent)} byte(s), such as "
            f"{absent[0]}, so llama.cpp would fail on a character outside the vocabulary. "
            "Choose another target with --to."
        )


def _vocabulary(files: TokenizerFiles, gemma4: bool) -> Vocabulary:
    if TOKENIZER_JSON in files.names:
        return read_tokenizer_json(files, gemma4)
    if SENTENCEPIECE in files.names:
        vocabulary = read_sentencepiece(files)
        vocabulary.add(files.added_tokens(), files)
        if files.config.add_prefix_space is not None:
            vocabulary.space_prefix = files.config.add_prefix_space
        return vocabulary
    if plain_lists.TIKTOKEN in files.names:
        return plain_lists.read_tiktoken(files)
    if plain_lists.VOCAB in files.names and plain_lists.MERGES in files.names:
        return plain_lists.read_vocab_and_merges(files)
    raise InputError(
        f"{files.place} has no tokenizer, and a GGUF file must hold one. Put the model's "
        f"{TOKENIZER_JSON} (or {SENTENCEPIECE}, {plain_lists.TIKTOKEN}, or {plain_lists.VOCAB} "
        f"and {plain_lists.MERGES}) and tokenizer_config.json beside the weights."
    )


class _TemplateFile(msgspec.Struct):
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None


def _template_metadata(files: TokenizerFiles) -> dict[str, Value]:
    templates = _templates(files)
    metadata = {_TEMPLATE: string(templates.pop("default"))} if "default" in templates else {}
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in sorted(templates.items())}
    if named:
        if not metadata:
            files.warnings.append(
                f"None of the chat templates ({', '.join(named)}) is named 'default', so "
                "llama.cpp may chat in another format. Copy one to chat_template.jinja."
            )
        metadata[f"{_TEMPLATE}s"] = strings(named)
        metadata |= {f"{_TEMPLATE}.{name}": string(text) for name, text in named.items()}
    return metadata


def _templates(files: TokenizerFiles) -> dict[str, str]:
    """As in transformers, files of their own outrank tokenizer_config.json."""
    given = (
        files.config.chat_template
        or files.json_or_empty("chat_template.json", _TemplateFile).chat_template
    )
    if isinstance(given, list):
        templates = {entry.name: entry.template for entry in given}
    else:
        templates = {"default": given} if isinstance(given, str) else dict(given or {})
    for name in sorted(files.names):
        folder, _, base = name.rpartition("/")
        if folder in TEMPLATE_FOLDERS and base.endswith(".jinja"):
            templates[base.removesuffix(".jinja")] = files.text(name)
    if "chat_template.jinja" in files.names:
        templates["default"] = files.text("chat_template.jinja")
    return templates
