"""The keys that say what a model is and where it came from. None changes what it computes."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from streamq.checkpoints.card import Card
from streamq.checkpoints.front_matter import Pairs, writable
from streamq.containers.dtypes import Shape
from streamq.containers.gguf_values import Value, ValueType, scalar, string, strings, u32
from streamq.targets.gguf.model_names import counted_size, name_parts, title
from streamq.targets.target import ImatrixFile

NAME = "general.name"
# With this in its name, llama.cpp tokenizes a model as Phi-3, or fails for lack of its tokens.
LIKE_PHI_3 = re.compile(r"(phi)-?(3)", re.IGNORECASE)
_SAMPLING = {
    "sequence": ValueType.STRING,
    "top_k": ValueType.I32,
    **dict.fromkeys(("top_p", "min_p", "xtc_probability", "xtc_threshold", "temp"), ValueType.F32),
    "penalty_last_n": ValueType.I32,
    "penalty_repeat": ValueType.F32,
    "mirostat": ValueType.I32,
    **dict.fromkeys(("mirostat_tau", "mirostat_eta"), ValueType.F32),
}
SAMPLING_TYPES = {f"general.sampling.{key}": kind for key, kind in _SAMPLING.items()}
_IN_CONFIG = {"temp": ("temperature",), "penalty_repeat": ("penalty_repeat", "repetition_penalty")}
_OWN = ("name", "author", "version", "organization", "finetune", "basename", "description")
_LINKS = ("url", "doi", "uuid", "repo_url")
_OF_REFERENCE = ("name", "author", "version", "organization", "description", *_LINKS)
_HUB = "https://huggingface.co"
_HUB_URL = re.compile(r"https?://huggingface\.co/([^/]+/[^/]+)")


def card_keys(card: Card, tensors: Sequence[tuple[str, Shape]]) -> dict[str, Value]:
    """For the file that holds these tensors."""
    weights = sum(math.prod(shape) for _, shape in tensors)
    known = {"size_label": counted_size(tensors), "name": card.name}
    known |= _named(card.name, weights) | _named(card.saved_as or "", weights) | dict(card.stated)
    known["name"] = LIKE_PHI_3.sub(r"\1 \2", known["name"])
    texts = {key: known.get(key) for key in (*_OWN, "size_label")}
    texts |= {"license": card.license, "license.name": card.license_name}
    texts |= {"license.link": card.license_link}
    texts |= {f"source.{key}": known.get(key) for key in _LINKS}
    keys = {key: string(text) for key, text in texts.items() if text}
    for kind, references in (("base_model", card.base_models), ("dataset", card.datasets)):
        keys |= {f"{kind}.count": u32(len(references))} if references else {}
        for number, reference in enumerate(references):
            own = _referred(reference, weights)
            keys |= {f"{kind}.{number}.{k}": string(own[k]) for k in _OF_REFERENCE if own.get(k)}
    tags = [*card.tags, *filter(None, [card.pipeline_tag])]
    keys |= {k: strings(own) for k, own in (("tags", tags), ("languages", card.languages)) if own}
    return {f"general.{key}": value for key, value in keys.items()}


def _named(model_id: str, weights: int) -> dict[str, str]:
    owner, name = _owner_and_name(model_id)
    found = {"name": title(name), "organization": title(owner), **name_parts(name, weights)}
    return {key: text for key, text in found.items() if text}


def _owner_and_name(model_id: str) -> tuple[str, str]:
    owner, slash, name = model_id.partition("/")
    return (owner, name) if slash and " " not in model_id else ("", model_id)


def _referred(reference: str | Pairs, weights: int) -> dict[str, str]:
    if not isinstance(reference, str):
        return dict(reference)
    if reference.startswith(("http://", "https://", "ssh://")):
        on_hub = _HUB_URL.fullmatch(reference)
        return (_named(on_hub[1], weights) if on_hub else {}) | {"repo_url": reference}
    has_owner = _owner_and_name(reference)[0]
    return _named(reference, weights) | ({"repo_url": f"{_HUB}/{reference}"} if has_owner else {})


def sampling_keys(config: Mapping[str, Any]) -> tuple[dict[str, Value], list[str]]:
    """From generation_config.json, with those of its keys whose values GGUF cannot hold."""
    keys, unusable = {}, []
    for (own, kind), key in zip(_SAMPLING.items(), SAMPLING_TYPES, strict=True):
        name = next((name for name in _IN_CONFIG.get(own, (own,)) if name in config), None)
        if name is None or config[name] in (None, ""):
            continue
        try:
            keys[key] = as_kind(kind, config[name])
        except ValueError:
            unusable.append(name)
    return keys, unusable


def as_kind(kind: ValueType, item: object) -> Value:
    """Raises ValueError unless that type holds it."""
    if kind == ValueType.STRING and isinstance(item, str):
        return string(writable(item))
    if kind == ValueType.BOOL and isinstance(item, bool):
        return scalar(kind, item)
    is_numeric = kind not in (ValueType.STRING, ValueType.BOOL, ValueType.ARRAY)
    if is_numeric and isinstance(item, int | float) and not isinstance(item, bool):
        if kind in (ValueType.F32, ValueType.F64) and abs(item) < math.inf:
            return scalar(kind, item)
        if item % 1 == 0:
            return scalar(kind, int(item))
    raise ValueError(f"{item!r:.60} cannot be stored as {kind.name}")


def imatrix_keys(file: ImatrixFile) -> dict[str, Value]:
    keys = {
        "file": string(file.name),
        "dataset": string(file.datasets[0]) if file.datasets else None,
        "entries_count": u32(file.entries),
        "chunks_count": u32(file.chunks) if file.chunks else None,
    }
    return {f"quantize.imatrix.{key}": value for key, value in keys.items() if value}
