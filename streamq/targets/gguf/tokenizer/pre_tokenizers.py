"""Which of llama.cpp's built-in ways of cutting text into words a byte BPE needs.

A GGUF file holds only a name. We compare the steps themselves with what each name does, since
two tokenizers that agree on a sample text can still differ on another.
"""

import difflib
from collections.abc import Collection, Iterator
from typing import Any

from streamq.errors import InputError
from streamq.targets.gguf.tokenizer.files import TokenizerFiles

Step = dict[str, Any]

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_MARKS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_IDEOGRAPHS_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_MARKED_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
)


def _cased_words(suffix: str, restriction: str = "") -> tuple[str, str]:
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + restriction + "]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + restriction + "]"
    return f"{_LEAD}{upper}*{lower}+{suffix}", f"{_LEAD}{upper}+{lower}*{suffix}"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
KIMI_CHOICES = (
    r"[\p{Han}]+",
    *_cased_words(f"{_SUFFIX}?", r"&&[^\p{Han}]"),
    _DIGITS,
    _MARKS,
    *_SPACES.split("|"),
)
# The patterns that cut the text, one after another.
_NAMES = {
    (_GPT2,): "gpt-2",
    (_DIGIT, _GPT2): "smollm",
    (_either(_SUFFIX, _LEAD + r"\p{L}+", _DIGITS, _MARKS, _SPACES),): "llama-bpe",
    (_either(_SUFFIX, _LEAD + r"\p{L}+", _DIGIT, _MARKS, _SPACES),): "qwen2",
    (
        _either(
            _SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES
        ),
    ): "qwen35",
    (_either(*_cased_words(f"{_SUFFIX}?"), _DIGITS, _MARKS_AND_SLASHES, _SPACES),): "gpt-4o",
    (_either(*_cased_words(""), _DIGIT, _MARKS_AND_SLASHES, _SPACES),): "tekken",
    (_either(*KIMI_CHOICES),): "kimi-k2",
    (_either(*_cased_words(""), _THOUSANDS, _MARKS_AND_SLASHES, _SPACES),): "tekken-num3",
    (_DIGITS, _either(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}+", _MARKS, _SPACES)): "minicpm5",
    (_either(_LEAD + r"\p{L}+", _DIGIT, _MARKS, _SPACES),): "ufakzeka",
    (
        _either(_SUFFIX, _LEAD + r"(?:\p{L}|\p{M}|\u200C|\u200D)+", _DIGITS, _MARKS, _SPACES),
    ): "k2-horizon",
    (
        _DIGITS,
        _IDEOGRAPHS_AND_KANA,
        _either(*_MARKED_WORDS, r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES),
    ): "deepseek-v3",
    (
        _DIGITS,
        _IDEOGRAPHS_AND_KANA,
        _either(*_MARKED_WORDS, r" ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+"),
        _DIGIT,
    ): "spark2_5",
}

# Every name that llama.cpp 1.0 loads.
_KNOWN = """
    a.x-4.0 afmoe bailingmoe bailingmoe2 bloom chameleon chatglm-bpe codeshell cohere2moe command-r
    dbrx deepseek-coder deepseek-llm deepseek-r1-qwen deepseek-v3 default domyn-edge domyn-small
    exaone exaone-moe exaone4 f2llmv2 falcon falcon-h1 falcon3 flint gemma4 gigachat glm4 glm5 gpt-2
    gpt-4o gpt3-finnish granite-docling granite-embed-multi-311m granite-embed-multi-97m grok-2
    hunyuan hunyuan-dense hy_v4 inkling2 jais jais-2 jina-de jina-es jina-v1-en jina-v2-code
    jina-v2-de jina-v2-es jina-v5-nano joyai-llm k2-horizon kanana2 kimi-k2 kormo laguna lfm2
    llada-moe llama-bpe llama-v3 llama3 llama4 megrez mellum mellum2 midm-2.0 minerva-7b minicpm5
    minimax-m2 mmbert modern-bert mpt nemotron-3.5-embed olmo phi-2 pixtral poro-chat qwen2 qwen35
    refact roberta-bpe sarvam-moe seed-coder smaug-bpe smollm solar-open soprano spark2_5 stablelm2
    starcoder superbpe talkie tekken tekken-num3 tiny_aya trillion ufakzeka viking whitespace youtu
    zonos3
"""
KNOWN_NAMES = tuple(_KNOWN.split())


def steps_of(part: Step | None) -> Iterator[Step]:
    """The steps of a normalizer, pre-tokenizer or post-processor, with sequences opened."""
    if part is None:
        return
    inner = part.get("normalizers", part.get("pretokenizers", part.get("processors")))
    if isinstance(inner, list) and all(isinstance(step, dict) for step in inner):
        for step in inner:
            yield from steps_of(step)
    else:
        yield part


def identify(
    normalizers: list[Step], steps: list[Step], ignore_merges: bool, tokens: Collection[str]
) -> str | None:
    # llama.cpp normalizes nothing. NFC, which Qwen has, leaves nearly all real text as it is.
    if any(step.get("type") != "NFC" for step in normalizers):
        return None
    if not steps or steps[-1].get("type") != "ByteLevel" or steps[-1].get("add_prefix_space"):
        return None
    last = [_GPT2] if steps[-1].get("use_regex", True) else []
    alone = len(steps) == 2 and not last
    name = _NAMES.get((*(_pattern(step, alone) for step in steps[:-1]), *last))
    if name != "llama-bpe":
        return name
    # Four names share Llama 3's pattern. Two of them take a known word whole, without merges.
    if "[gMASK]" in tokens:
        return "glm4" if ignore_merges else "chatglm-bpe"
    return name if ignore_merges else "dbrx"


def _pattern(step: Step, alone: bool) -> str:
    if step.get("type") == "Digits" and step.get("individual_digits"):
        return _DIGIT
    manner = step.get("type"), step.get("behavior"), bool(step.get("invert"))
    # A pattern that works alone matches all of any text, so keeping only its matches drops nothing.
    if manner == ("Split", "Isolated", False) or (alone and manner == ("Split", "Removed", True)):
        match step.get("pattern"):
            case {"Regex": str(regex)}:
                return regex.replace("\r", r"\r").replace("\n", r"\n")
    return ""


def choose(identified: str | None, given: str | None, file: str, files: TokenizerFiles) -> str:
    if given is None:
        if identified is None:
            raise InputError(
                f"The way that {files.locate(file)} cuts text into words is not one that streamq "
                "can match to llama.cpp's, and a wrong one quietly degrades the model. Name it "
                "with --pre-tokenizer NAME: the `tokenizer.ggml.pre` of a GGUF file of this "
                "model's family, such as llama-bpe or qwen2."
            )
        return identified
    if given not in KNOWN_NAMES:
        nearest = difflib.get_close_matches(given.lower(), KNOWN_NAMES, n=1, cutoff=0)[0]
        files.warnings.append(
            f"llama.cpp 1.0 knows no pre-tokenizer {given!r} and will refuse to load the "
            f"output. The nearest name is {nearest!r}."
        )
    elif identified not in (None, given):
        files.warnings.append(
            f"Using --pre-tokenizer {given}, although {files.locate(file)} matches {identified}."
        )
    return given
