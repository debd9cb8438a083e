"""`--override-kv KEY=TYPE:VALUE`, which sets a key of the header."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from streamq.checkpoints.front_matter import writable
from streamq.checkpoints.gguf import ARCHITECTURE
from streamq.containers.gguf_file import ALIGNMENT_KEY
from streamq.containers.gguf_values import Value, ValueType
from streamq.errors import InputError
from streamq.targets.gguf.description import LIKE_PHI_3, NAME, SAMPLING_TYPES, as_kind

_FORM = re.compile(r"([!-<>-~]{1,127})=(int|float|bool|str):(.*)", re.DOTALL)
_NUMBERS = {
    "int": re.compile(r"[+-]?[0-9]{1,30}"),
    "float": re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?"),
}
_WRITTEN_AS = {
    "int": ValueType.U32,
    "float": ValueType.F32,
    "bool": ValueType.BOOL,
    "str": ValueType.STRING,
}
_EXPECTED = {
    "int": "a whole number",
    "float": "a finite number",
    "bool": "true or false",
    "str": "UTF-8 text without NUL",
}
_TOKENS = "tokenizer.ggml.tokens"
_ARRAYS = {"general.tags", "general.languages", "tokenizer.chat_templates", _TOKENS}
_ARRAYS |= {f"tokenizer.ggml.{k}" for k in ("merges", "scores", "token_type", "suppress_tokens")}
_OF_PHI_3 = {"</s>", "<unk>", "<s>", "<|endoftext|>"}
_IS_ARRAY = "that key is an array, which cannot be overridden. Leave it out"


class _Override(NamedTuple):
    key: str
    type: str
    item: float | str


def checked(entries: Iterable[str]) -> tuple[str, ...]:
    """The last entry for each key, in the order of the keys."""
    last = {_parse(entry).key: entry for entry in entries}
    return tuple(last[key] for key in sorted(last))


def overriding_keys(entries: Iterable[str], metadata: Mapping[str, Value]) -> dict[str, Value]:
    """A key keeps its type, since llama.cpp refuses a file in which it has another."""
    keys = {}
    for entry in entries:
        key, word, item = _parse(entry)
        kind = metadata[key].kind if key in metadata else _WRITTEN_AS[word]
        if key not in metadata and word == "int" and SAMPLING_TYPES.get(key) == ValueType.I32:
            kind = ValueType.I32 if str(item).startswith("-") else kind
        if kind == ValueType.ARRAY:
            raise _refusal(entry, _IS_ARRAY)
        try:
            keys[key] = as_kind(kind, item)
        except ValueError as error:
            raise _refusal(entry, f"{error}, the key's type. Give a value of that type") from None
        is_phi_3 = key == NAME and _TOKENS in metadata and LIKE_PHI_3.search(str(item))
        if is_phi_3 and not _OF_PHI_3.issubset(metadata[_TOKENS].value):
            cause = "llama.cpp would take the model for Phi-3, and fail for lack of its tokens"
            raise _refusal(entry, f"{cause}. Put a space before the 3")
    return keys


def _parse(entry: str) -> _Override:
    if not (found := isinstance(entry, str) and _FORM.fullmatch(entry)):
        raise _refusal(
            entry,
            "it is not KEY=TYPE:VALUE. Give a key of up to 127 ASCII characters, and int, float, "
            "bool or str, as in general.name=str:Mine",
        )
    key, word, text = found.groups()
    if key in (ARCHITECTURE, ALIGNMENT_KEY) or key.startswith(("split.", "streamq.")):
        raise _refusal(entry, "the file cannot be read unless streamq sets that key. Leave it out")
    if key in _ARRAYS:
        raise _refusal(entry, _IS_ARRAY)
    if word == "str" and writable(text) == text:
        return _Override(key, word, text)
    if word == "bool" and text in ("true", "false"):
        return _Override(key, word, text == "true")
    if word in _NUMBERS and _NUMBERS[word].fullmatch(text):
        return _Override(key, word, int(text) if word == "int" else float(text))
    raise _refusal(entry, f"{text!r:.60} is no {word}. Give {_EXPECTED[word]}")


def _refusal(entry: object, cause_and_cure: str) -> InputError:
    return InputError(f"--override-kv {entry!r:.200}: {cause_and_cure}.")
