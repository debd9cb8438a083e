"""Byte BPEs kept as lists of tokens, with the rest of the tokenizer in a Python class."""

import base64

from streamq.targets.gguf.tokenizer.files import TokenizerFiles
from streamq.targets.gguf.tokenizer.pre_tokenizers import KIMI_CHOICES
from streamq.targets.gguf.tokenizer.vocabulary import Vocabulary, by_id

VOCAB, MERGES, TIKTOKEN = "vocab.json", "merges.txt", "tiktoken.model"
LONGEST_TIKTOKEN = 4096  # Finding a token's merges takes the square of its length.

_PRE_OF_CLASS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}
# A byte BPE spells each byte as one visible character: its own if it can, else one from U+0100.
_INVISIBLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE)}


def read_vocab_and_merges(files: TokenizerFiles) -> Vocabulary:
    ids = files.json(VOCAB, dict[str, int])
    merges = []
    for number, line in enumerate(files.text(MERGES).split("\n"), 1):
        if not line or (number == 1 and line.startswith("#version")):
            continue
        if line.count(" ") != 1 or line.replace(" ", "") not in ids:
            raise files.damaged(MERGES, f"line {number:,} is not the halves of a token in {VOCAB}")
        merges.append(line)
    vocabulary = Vocabulary(VOCAB, "gpt2", by_id(ids, VOCAB, files), merges=merges)
    if not files.config.add_prefix_space:
        name = files.config.tokenizer_class or ""
        vocabulary.pre = _PRE_OF_CLASS.get(name.removesuffix("Fast"))
    vocabulary.add(files.added_tokens(), files)
    return vocabulary


def read_tiktoken(files: TokenizerFiles) -> Vocabulary:
    ranks = {}
    for number, line in enumerate(files.data(TIKTOKEN).splitlines(), 1):
        if not line:
            continue
        try:
            token, rank = line.split()
            text = base64.b64decode(token, validate=True).decode("latin-1").translate(_SPELLING)
            ranks[text] = int(rank)
        except ValueError:
            raise files.damaged(TIKTOKEN, f"line {number:,} is not a token and its rank") from None
    longest = max(map(len, ranks), default=0)
    files.refuse_excess(TIKTOKEN, longest, LONGEST_TIKTOKEN, "bytes in one token")
    tokens = by_id(ranks, TIKTOKEN, files)
    # tiktoken joins any two tokens that make a third, those that make the lowest rank first.
    merges = [
        f"{text[:cut]} {text[cut:]}"
        for _, text in sorted(tokens.items())
        for cut in range(1, len(text))
        if text[:cut] in ranks and text[cut:] in ranks
    ]
    vocabulary = Vocabulary(TIKTOKEN, "gpt2", tokens, merges=merges)
    if _has_kimis_pattern(files):
        vocabulary.pre = "kimi-k2"
    vocabulary.add(files.added_tokens(), files)
    return vocabulary


def _has_kimis_pattern(files: TokenizerFiles) -> bool:
    """The pattern is only in the model's own code, which we read but never run."""
    listed = "".join(f'r"""{choice}""",' for choice in KIMI_CHOICES).replace(" ", "")
    return any(
        f"[{listed}]" in "".join(files.text(name).split())
        for name in files.names
        if name.startswith("tokenization") and name.endswith(".py")
    )
