"""A vocabulary in llama.cpp's terms, whichever files it came from."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from streamq.errors import InputError
from streamq.targets.gguf.tokenizer.files import AddedToken, TokenizerFiles

SPACE = "\u2581"  # How SentencePiece spells one.
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))
MOST_TOKENS = 2**22

# Models often fail to mark these as special, and llama.cpp would then print them.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class Vocabulary:
    file: str
    model: Literal["gpt2", "llama", "gemma4"]
    tokens: dict[int, str]
    types: dict[int, TokenType] = field(default_factory=dict)  # Of those that are not normal.
    scores: dict[int, float] | None = None
    merges: list[str] | None = None
    pre: str | None = None
    space_prefix: bool = False
    default_ids: dict[str, int] = field(default_factory=dict)  # By role, if no config names one.
    # The ids that tokenizer.json puts before and after a text, if it has a template for that.
    wrapping: tuple[list[int], list[int]] | None = None
    _added: set[int] = field(default_factory=set)

    def add(self, added: Mapping[int, AddedToken], files: TokenizerFiles) -> None:
        named = set(files.special_names.values())
        for token_id, token in added.items():
            text = token.content
            known = self.tokens.get(token_id) == text
            if token_id not in self.tokens:
                self._added.add(token_id)
            if known and self.types.get(token_id) in (TokenType.UNKNOWN, TokenType.BYTE):
                continue
            if token.special or text in named or _LOOKS_SPECIAL.fullmatch(text):
                self.types[token_id] = TokenType.CONTROL
            elif self.model != "gpt2" and SPACE in text:
                if known and not token.normalized:
                    continue  # Spaces reach it through merges, which need its spelling.
                # llama.cpp looks for added tokens before it respells spaces.
                self.types[token_id], text = TokenType.USER_DEFINED, text.replace(SPACE, " ")
            elif not known or self.types.get(token_id) != TokenType.CONTROL:
                self.types[token_id] = TokenType.USER_DEFINED
            self.tokens[token_id] = text
        if fussy := [t.content for t in added.values() if t.lstrip or t.rstrip or t.single_word]:
            files.warnings.append(
                f"GGUF cannot record how {len(fussy):,} added token(s), such as {fussy[0]!r}, "
                "treat the spaces beside them, so llama.cpp may tokenize those spaces differently."
            )

    def fit(self, size: int, files: TokenizerFiles) -> None:
        """Leave exactly one token for each row of the embedding, all different."""
        if not self.tokens or min(self.tokens) < 0:
            raise files.damaged(self.file, "it has no tokens, or one with a negative id")
        beyond = sorted(token_id for token_id in self.tokens if token_id >= size)
        if not self._added.issuperset(beyond):
            raise InputError(
                f"{files.locate(self.file)} has ids up to {beyond[-1]:,}, but the model has only "
                f"{size:,} tokens. Put this model's own tokenizer files beside it."
            )
        if beyond:
            files.warnings.append(
                f"{len(beyond):,} added token(s), such as {self.tokens[beyond[0]]!r}, lie beyond "
                f"the model's {size:,} embeddings and are left out."
            )
        for token_id in beyond:
            del self.tokens[token_id]
        ids = self.ids()
        if len(ids) < len(self.tokens):  # llama.cpp would abort on loading.
            first, text = next(item for item in self.tokens.items() if ids[item[1]] != item[0])
            raise files.damaged(self.file, f"{text!r} is both token {first} and {ids[text]}")
        for token_id in range(size):
            if token_id not in self.tokens:
                filler = f"[PAD{token_id}]"
                while filler in ids:
                    filler += "_"
                self.tokens[token_id], self.types[token_id] = filler, TokenType.UNUSED

    def ids(self) -> dict[str, int]:
        return dict(zip(self.tokens.values(), self.tokens, strict=True))


def by_id(ids: Mapping[str, int], file: str, files: TokenizerFiles) -> dict[int, str]:
    tokens = dict(zip(ids.values(), ids, strict=True))
    if len(tokens) < len(ids):
        text, token_id = next(item for item in ids.items() if tokens[item[1]] != item[0])
        raise files.damaged(file, f"{text!r} and {tokens[token_id]!r} share the id {token_id}")
    return tokens
