"""tokenizer.json, which holds a byte BPE, or SentencePiece's kind of BPE over characters."""

from typing import Any

import msgspec

from streamq.containers.limits import DEEPEST_JSON, nesting
from streamq.targets.gguf.tokenizer.files import AddedToken, TokenizerFiles
from streamq.targets.gguf.tokenizer.pre_tokenizers import Step, identify, steps_of
from streamq.targets.gguf.tokenizer.sentencepiece_model import SENTENCEPIECE, read_sentencepiece
from streamq.targets.gguf.tokenizer.vocabulary import (
    BYTE_TOKENS,
    SPACE,
    TokenType,
    Vocabulary,
    by_id,
)

TOKENIZER_JSON = "tokenizer.json"

# llama.cpp's chat parser must see these in the output, where control tokens are hidden.
_GEMMA4_VISIBLE = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[Any]
    type: str | None = None  # The oldest files leave it out.
    merges: list[str | tuple[str, str]] | None = None
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class _File(msgspec.Struct):
    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


def read_tokenizer_json(files: TokenizerFiles, gemma4: bool) -> Vocabulary:
    parsed = files.json(TOKENIZER_JSON, _File)
    for part in (parsed.normalizer, parsed.pre_tokenizer, parsed.post_processor):
        files.refuse_excess(TOKENIZER_JSON, nesting(part), DEEPEST_JSON, "levels of nesting")
    model = parsed.model
    if model.type not in ("BPE", None) or model.merges is None or isinstance(model.vocab, list):
        raise files.unsupported(TOKENIZER_JSON, f"a {model.type or 'non-BPE'} tokenizer")
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise files.unsupported(TOKENIZER_JSON, "a BPE that marks the ends of words")
    normalizers, steps = list(steps_of(parsed.normalizer)), list(steps_of(parsed.pre_tokenizer))
    tokens = by_id(model.vocab, TOKENIZER_JSON, files)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.merges]

    if any(step.get("type") == "ByteLevel" for step in steps):
        vocabulary = Vocabulary(TOKENIZER_JSON, "gpt2", tokens, merges=merges)
        texts = model.vocab.keys() | {token.content for token in parsed.added_tokens}
        vocabulary.pre = identify(normalizers, steps, model.ignore_merges, texts)
    elif model.byte_fallback:
        prefix = _space_prefix(normalizers + steps, files)
        # Gemma's tokenizers are known by a split on spaces, which its normalizer leaves none of.
        gemma4 = gemma4 or any(step.get("type") == "Split" for step in steps)
        if gemma4 and not prefix:
            vocabulary = Vocabulary(TOKENIZER_JSON, "gemma4", tokens, scores={}, merges=merges)
        elif SENTENCEPIECE in files.names:  # The original, from which the merges were made.
            vocabulary = _original(tokens, files)
        else:
            scores = _scores(merges, model.vocab)
            vocabulary = Vocabulary(TOKENIZER_JSON, "llama", tokens, scores=scores)
        vocabulary.space_prefix = prefix
        for text in model.vocab.keys() & BYTE_TOKENS:
            vocabulary.types[model.vocab[text]] = TokenType.BYTE
        if vocabulary.model == "llama" and model.unk_token in model.vocab:
            vocabulary.types[model.vocab[model.unk_token]] = TokenType.UNKNOWN
    else:
        raise files.unsupported(TOKENIZER_JSON, "a BPE that cannot spell every byte")

    added = files.added_tokens() | {token.id: token for token in parsed.added_tokens}
    vocabulary.add(added, files)
    if vocabulary.model == "gemma4":
        for token_id, token in added.items():
            if token.content in _GEMMA4_VISIBLE:
                vocabulary.types[token_id] = TokenType.USER_DEFINED
    if model.unk_token in model.vocab:
        vocabulary.default_ids["unk"] = model.vocab[model.unk_token]
    vocabulary.wrapping = _wrapping(parsed.post_processor, files)
    return vocabulary


def _original(tokens: dict[int, str], files: TokenizerFiles) -> Vocabulary:
    vocabulary = read_sentencepiece(files)
    for token_id, text in tokens.items():
        theirs = vocabulary.tokens.get(token_id)
        if theirs != text and token_id not in vocabulary.types:
            raise files.damaged(
                SENTENCEPIECE,
                f"its token {token_id} is {theirs!r}, but {TOKENIZER_JSON} has {text!r} there",
            )
    return vocabulary


def _space_prefix(steps: list[Step], files: TokenizerFiles) -> bool:
    """Whether a space goes before the text. These steps must do nothing else but respell spaces."""
    prefix = respelled = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": mark} if mark == SPACE:
                prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": mark} if mark == SPACE:
                respelled = True
            case {"type": "Split", "pattern": {"String": " "}} if respelled:
                pass
            case {"type": "Metaspace", "replacement": mark} if mark == SPACE:
                respelled = True
                never = step.get("prepend_scheme") == "never"
                if not prefix and not never and step.get("add_prefix_space") is not False:
                    prefix = True
                    files.warnings.append(
                        f"{files.locate(TOKENIZER_JSON)} adds no space before a space, and "
                        "llama.cpp does. It also adds one after each special token."
                    )
                if step.get("split", True):
                    files.warnings.append(
                        f"{files.locate(TOKENIZER_JSON)} cuts text at every space and llama.cpp "
                        "does not, so runs of spaces may be tokenized differently."
                    )
            case _:
                what = f"a SentencePiece tokenizer with a {step.get('type')} step"
                raise files.unsupported(TOKENIZER_JSON, what)
    if not respelled:
        raise files.unsupported(TOKENIZER_JSON, "a BPE over characters that keeps plain spaces")
    return prefix


def _scores(merges: list[str], ids: dict[str, int]) -> dict[int, float]:
    """llama.cpp first joins the pair that makes the token of highest score."""
    scores = dict.fromkeys(ids.values(), -float(len(merges)))
    for rank in reversed(range(len(merges))):
        if (token_id := ids.get(merges[rank].replace(" ", "", 1))) is not None:
            scores[token_id] = -float(rank)
    return scores


class _Piece(msgspec.Struct):
    id: str


class _Special(msgspec.Struct):
    ids: list[int]


class _Processor(msgspec.Struct):
    type: str
    single: list[dict[str, _Piece]] = []
    special_tokens: dict[str, _Special] = {}
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None


def _wrapping(processor: Step | None, files: TokenizerFiles) -> tuple[list[int], list[int]] | None:
    for raw in steps_of(processor):
        step = files.decode(TOKENIZER_JSON, msgspec.json.encode(raw), _Processor)
        if step.cls and step.sep:
            return [step.cls[1]], [step.sep[1]]
        if step.type == "TemplateProcessing":
            before: list[int] = []
            after: list[int] = []
            side = before
            for item in step.single:
                if "SpecialToken" not in item:
                    side = after
                elif (name := item["SpecialToken"].id) in step.special_tokens:
                    side += step.special_tokens[name].ids
                else:
                    raise files.damaged(TOKENIZER_JSON, f"its post-processor lacks {name!r}")
            return before, after
    return None
