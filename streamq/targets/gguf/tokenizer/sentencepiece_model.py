"""tokenizer.model. It is a protobuf message, of which we need too little to want the library."""

import struct
from collections.abc import Iterator
from typing import Any

from streamq.targets.gguf.tokenizer.files import TokenizerFiles
from streamq.targets.gguf.tokenizer.vocabulary import MOST_TOKENS, SPACE, TokenType, Vocabulary

SENTENCEPIECE = "tokenizer.model"

# Protobuf tags, which are eight times the field's number plus its wire type.
_PIECE, _TRAINER, _NORMALIZER = 0x0A, 0x12, 0x1A
_TEXT, _SCORE, _TYPE = 0x0A, 0x15, 0x18
_ALGORITHM, _UNIGRAM, _BPE = 0x18, 1, 2
_SPECIAL_IDS = {"unk": (40 * 8, 0), "bos": (41 * 8, 1), "eos": (42 * 8, 2), "pad": (43 * 8, -1)}
_CHARACTER_MAP, _DUMMY_PREFIX, _SQUEEZE_SPACES = 0x12, 0x18, 0x20


def read_sentencepiece(files: TokenizerFiles) -> Vocabulary:
    """Without the tokens that other files add."""
    scores: dict[int, float] = {}
    vocabulary = Vocabulary(SENTENCEPIECE, "llama", {}, scores=scores)
    specs: dict[int, dict[int, Any]] = {}
    try:
        for tag, body in _fields(files.data(SENTENCEPIECE)):
            if tag in (_TRAINER, _NORMALIZER):
                specs[tag] = dict(_fields(body))
            elif tag == _PIECE:
                piece, token_id = dict(_fields(body)), len(scores)
                files.refuse_excess(SENTENCEPIECE, token_id + 1, MOST_TOKENS, "tokens or more")
                text = piece[_TEXT].decode()
                scores[token_id] = struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0]
                kind = TokenType(piece.get(_TYPE, TokenType.NORMAL))  # GGUF numbers them alike.
                if kind != TokenType.NORMAL:
                    vocabulary.types[token_id] = kind
                # llama.cpp looks for user-defined tokens before it respells spaces.
                whole = kind == TokenType.USER_DEFINED
                vocabulary.tokens[token_id] = text.replace(SPACE, " ") if whole else text
        trainer, normalizer = specs[_TRAINER], specs[_NORMALIZER]
    except (ValueError, LookupError):
        raise files.damaged(SENTENCEPIECE, "it is not a whole SentencePiece model") from None
    if trainer.get(_ALGORITHM, _UNIGRAM) != _BPE:
        raise files.unsupported(SENTENCEPIECE, "a SentencePiece model of another kind than BPE")
    if normalizer.get(_CHARACTER_MAP) or normalizer.get(_SQUEEZE_SPACES, True):
        files.warnings.append(
            f"{files.locate(SENTENCEPIECE)} normalizes text and llama.cpp does not, so unusual "
            "characters and runs of spaces may be tokenized differently."
        )
    vocabulary.space_prefix = bool(normalizer.get(_DUMMY_PREFIX, True))
    for role, (tag, default) in _SPECIAL_IDS.items():
        if (token_id := trainer.get(tag, default)) in scores:
            vocabulary.default_ids[role] = token_id
    return vocabulary


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == 0:
            number, at = _varint(data, at)
            yield tag, number
            continue
        length, at = _varint(data, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
        if at + length > len(data):
            raise ValueError("truncated")
        yield tag, data[at : at + length]
        at += length


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for index in range(10):
        byte = data[at + index]
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, at + index + 1
    raise ValueError("overlong number")
