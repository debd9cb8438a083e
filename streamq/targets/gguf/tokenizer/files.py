"""The tokenizer's files, read with their faults put into words."""

import codecs
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from streamq.containers.limits import (
    JSON_ERRORS,
    BadFileError,
    excess,
    refuse_crowded_json,
    refuse_lfs_pointer,
)
from streamq.errors import InputError

_T = TypeVar("_T")


class AddedToken(msgspec.Struct):
    content: str
    id: int = -1  # Only tokenizer.json keeps it here.
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class NamedTemplate(msgspec.Struct):
    name: str
    template: str


class SpecialNames(msgspec.Struct):
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    sep_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    mask_token: str | AddedToken | None = None


class TokenizerConfig(SpecialNames):
    tokenizer_class: str | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    added_tokens_decoder: dict[int, AddedToken] | None = None
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None


class TokenizerFiles:
    def __init__(
        self, read: Callable[[str], bytes | None], names: Collection[str], place: str
    ) -> None:
        self._read, self.names, self.place = read, names, place
        self.warnings: list[str] = []

    def locate(self, name: str) -> str:
        return f"{self.place.rstrip('/')}/{name}"

    def damaged(self, name: str, cause: str) -> InputError:
        return InputError(
            f"{self.locate(name)} cannot be used: {cause}. Replace it with a good copy."
        )

    def refuse_excess(self, name: str, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self.damaged(name, f"it has {excess(count, limit, what)}")

    def unsupported(self, name: str, what: str) -> InputError:
        return InputError(
            f"{self.locate(name)} is {what}, which streamq cannot write to GGUF. Convert the model "
            "with llama.cpp's convert_hf_to_gguf.py and give its output as the source."
        )

    def data(self, name: str) -> bytes:
        data = self._read(name)
        if not data:
            raise self.damaged(name, "it is gone" if data is None else "it is empty")
        try:
            refuse_lfs_pointer(data[:256], len(data))
        except BadFileError as error:
            raise self.damaged(name, str(error)) from None
        return data

    def text(self, name: str) -> str:
        try:
            text = self.data(name).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.damaged(name, f"it is not UTF-8, at byte {error.start:,}") from None
        return text.replace("\r\n", "\n")  # As transformers reads it.

    def json(self, name: str, shape: type[_T]) -> _T:
        return self.decode(name, self.data(name).removeprefix(codecs.BOM_UTF8), shape)

    def decode(self, name: str, data: bytes, shape: type[_T]) -> _T:
        try:
            refuse_crowded_json("it", data)
            return msgspec.json.decode(data, type=shape)
        except BadFileError as error:
            raise self.damaged(name, str(error)) from None
        except JSON_ERRORS as error:
            raise self.damaged(name, f"it is malformed ({error})") from None

    def json_or_empty(self, name: str, shape: type[_T]) -> _T:
        return self.json(name, shape) if name in self.names else shape()

    @cached_property
    def config(self) -> TokenizerConfig:
        return self.json_or_empty("tokenizer_config.json", TokenizerConfig)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.json_or_empty("generation_config.json", dict[str, Any])

    @cached_property
    def special_names(self) -> dict[str, str]:
        """The text of each special token, by role: "bos", "eos" and so on."""
        older = self.json_or_empty("special_tokens_map.json", SpecialNames)
        return {
            key.removesuffix("_token"): token if isinstance(token, str) else token.content
            for key in SpecialNames.__struct_fields__
            if (token := getattr(self.config, key) or getattr(older, key))
        }

    def added_tokens(self) -> dict[int, AddedToken]:
        """Those that are listed outside the vocabulary's own file."""
        plain = self.json_or_empty("added_tokens.json", dict[str, int])
        added = {token_id: AddedToken(text) for text, token_id in plain.items()}
        return added | (self.config.added_tokens_decoder or {})
