"""Reads a name such as Qwen3-30B-A3B-Instruct-2507 by GGUF's naming convention."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from streamq.containers.dtypes import Shape

_UNITS = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_VERSION = re.compile(r"(?:v|iter)?\d+(?:\.\d+)*", re.IGNORECASE)
_PRECISION = re.compile(r"i?q\d(?:_\w)*|b?fp?(?:16|32)", re.IGNORECASE)
# As in 7B, 1_8b, 8x7B, A3B and 7b1.
_COUNT = re.compile(r"(a|\d+x|)(\d+(?:[._]\d+)?)([kmbt])(\d?)", re.IGNORECASE)
_SIZE_WORDS = ("mini", "small", "medium", "large", "xl", "xxl")
_PURPOSES = ("chat", "instruct", "lora", "vision")
_PLAIN, _SIZE_WORD = "plain", "size word"


class _Word(NamedTuple):
    text: str
    kind: str


def name_parts(name: str, weights: int) -> dict[str, str]:
    """Those of basename, finetune, version and size_label that it has."""
    if " " in name:
        return {}
    texts = filter(None, name.split("-"))
    words = [_word(text, weights, is_first=not place) for place, text in enumerate(texts)]
    has_count = any(word.kind == "size_label" for word in words)
    of_size_words = _PLAIN if has_count else "size_label"
    words = [_Word(text, of_size_words if kind == _SIZE_WORD else kind) for text, kind in words]

    base_length = 0  # Versions are part of the base name, unless they end the whole name.
    for place, (text, kind) in enumerate(words):
        if kind == _PLAIN and text[0].isalpha():
            base_length = place + 1
        elif kind != "version":
            base_length = place
            break
    parts: dict[str, list[str]] = {}
    for text, kind in words[base_length:]:
        own = parts.setdefault("finetune" if kind == _PLAIN else kind, [])
        own += [] if kind == "size_label" and text in own else [text]
    parts.pop("precision", None)
    if parts and base_length:  # With nothing else, no word is known to be the base.
        parts["basename"] = [word.text for word in words[:base_length]]
    return {kind: "-".join(own) for kind, own in parts.items()}


def _word(text: str, weights: int, is_first: bool) -> _Word:
    if _VERSION.fullmatch(text):
        return _Word(text, "version")
    if _PRECISION.fullmatch(text):
        return _Word(text, "precision")
    if is_first:
        return _Word(text, _PLAIN)
    if count := _COUNT.fullmatch(text):
        lead, number, unit, tenths = count.groups()
        number = number.replace("_", ".") + f".{tenths}" * bool(tenths)
        is_total = not lead and number.count(".") < 2 and unit.upper() in _UNITS
        if is_total and abs(float(number) * _UNITS[unit.upper()] - weights) > 7 * weights // 8:
            return _Word(number + unit.lower(), "finetune")  # Such as a context of 128k.
        return _Word(lead + number + unit.upper(), "size_label")
    if text.lower() in _SIZE_WORDS:
        return _Word(text, _SIZE_WORD)
    return _Word(text, "finetune" if text.lower() in _PURPOSES else _PLAIN)


def title(name: str) -> str:
    """Acronyms, sizes and versions keep their case."""
    return " ".join(
        word.title() if word.islower() and not re.fullmatch(r"\d.*|v\d+(\.\d+)*", word) else word
        for word in name.replace("-", " ").split()
    )


def counted_size(tensors: Iterable[tuple[str, Shape]]) -> str:
    """As in 135M, or 32x99M: the experts, and the weights of a model that had only one."""
    weights, experts = 0, []
    for name, shape in tensors:
        is_stack = "_exps." in name and len(shape) > 2 and all(shape)
        experts += [shape[-2 if ".bias" in name else -3]] if is_stack else []
        weights += math.prod(shape) // (experts[-1] if is_stack else 1)
    unit = next((unit for unit in "TBM" if weights > _UNITS[unit]), "K")
    scaled = weights * (1 / _UNITS[unit])
    decimals = sum(round(scaled) < limit for limit in (1, 10))
    lead = f"{sum(experts) // len(experts)}x" if experts else ""
    return f"{lead}{scaled:.{decimals}f}{unit}"
