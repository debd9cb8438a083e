"""A model's files beside its weights: reading its config and index, and which travel with it."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from streamq.containers.folder import FileStat, Folder, Span
from streamq.containers.limits import (
    DEEPEST_JSON,
    BadFileError,
    nesting,
    refuse_crowded_json,
    refuse_lfs_pointer,
)
from streamq.sizes import MiB

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
MODULES = "modules.json"  # Of sentence-transformers.
JANG_CONFIG = "jang_config.json"
JANG_CONFIGS = (JANG_CONFIG, "jjqf_config.json", "jang_cfg.json", "mxq_config.json")
AXQUANT_MANIFEST = "axquant_quantizer_execution.json"
TEMPLATE_FOLDERS = ("additional_chat_templates", "chat_templates")

# What to ask a web server for, since it cannot list a folder.
USUAL_NAMES = (
    CONFIG,
    INDEX,
    JANG_CONFIG,
    "model.safetensors",
    "LICENSE",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "hf_quant_config.json",
    "merges.txt",
    MODULES,
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenization_kimi.py",
    "tokenization_moonshot.py",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)

_LARGEST = 128 * MiB
_LARGEST_POINTER = 256
_ESSENTIAL = ("tokenizer.json", "tokenizer_config.json")
_WANTED = re.compile(
    r".*\.(json|jsonl|txt|model|model\.v\d+|jinja|py|tiktoken|md)|.*(licen[cs]e|notice|copying).*",
    re.IGNORECASE,
)
_ABOUT_OLD_WEIGHTS = re.compile(
    r"\..*|config\.json|readme\.md|.*\.index\.json|.*\.safetensors|.*quant.*config\.json"
    rf"|{'|'.join(map(re.escape, JANG_CONFIGS))}|axquant_.*"
    r"|(.*\.)?streamq-manifest\.json|zarr\.json|(sha\d*|md5|check)sums?\.txt",
    re.IGNORECASE,
)
LARGEST_CONFIG = 64 * MiB  # A quantized model's may have an entry for each expert.
MOST_SETTINGS = 2**19  # Keys and values outside those entries. They are copied many times.
LARGEST_INDEX = 256 * MiB
_TOO_DEEP = f"it is nested more than {DEEPEST_JSON} levels deep"


def side_files_in(listing: dict[str, FileStat]) -> dict[str, FileStat]:
    """Of names that are one file on a Mac, only one is kept: the one that loaders ask for."""
    kept: dict[str, str] = {}
    for name in sorted(listing, key=lambda n: (n not in USUAL_NAMES, not n.islower(), n)):
        if _is_side_file(name, listing[name]):
            kept.setdefault(unicodedata.normalize("NFD", name).casefold(), name)
    names = set(kept.values())
    return {name: entry for name, entry in listing.items() if name in names}


def _is_side_file(name: str, entry: FileStat) -> bool:
    return (
        not entry.is_folder
        and name.isprintable()  # Bytes that are not UTF-8 cannot go into a manifest.
        and (entry.size <= _LARGEST or name in _ESSENTIAL)
        and bool(_WANTED.fullmatch(name))
        and not _ABOUT_OLD_WEIGHTS.fullmatch(name)
    )


def unusable_side_files(folder: Folder, entries: dict[str, FileStat]) -> Iterator[str]:
    """A model with a stand-in for its tokenizer would look finished, and not load."""
    for name, entry in entries.items():
        if entry.size < _LARGEST_POINTER or name in _ESSENTIAL:
            try:
                _check(folder, name, entry.size)
            except BadFileError as error:
                yield f"{name}: {error}"


def _check(folder: Folder, name: str, size: int) -> None:
    if not size:
        if folder.stat(name) is None:
            raise BadFileError("it is a link to nothing")
        if name in _ESSENTIAL:
            raise BadFileError("it is empty")
        return
    if size > _LARGEST:
        raise BadFileError(f"it is {size:,} bytes, over the limit of {_LARGEST // MiB} MiB")
    start = max(0, size - _LARGEST_POINTER)
    ending = folder.read(Span(name, start, size - start)).tobytes()
    if not start:
        refuse_lfs_pointer(ending, size)
    if name in _ESSENTIAL and ending.rstrip(b" \t\r\n\0")[-1:] not in (b"}", b""):
        raise BadFileError(
            f"it is truncated or malformed: its {size:,} bytes do not end as JSON does"
        )


def read_json_object(folder: Folder, name: str, size: int, largest: int) -> dict[str, Any]:
    """As in transformers, the last of two equal keys wins, and NaN and Infinity are numbers."""
    if not size:
        raise BadFileError("it is empty")
    if size > largest:
        raise BadFileError(f"it is {size:,} bytes, and the limit is {largest // MiB} MiB")
    data = folder.read(Span(name, 0, size)).tobytes()
    refuse_lfs_pointer(data[:256], size)
    refuse_crowded_json("it", data)
    try:
        value = json.loads(data)  # From bytes, json works out UTF-8, UTF-16 and a BOM by itself.
    except RecursionError:
        raise BadFileError(_TOO_DEEP) from None
    except UnicodeDecodeError as error:
        raise BadFileError(f"it is neither UTF-8 nor UTF-16, at byte {error.start:,}") from None
    except ValueError as error:
        is_page = data.lstrip().startswith(b"<")
        cause = "a web page, not JSON" if is_page else f"not valid JSON ({error})"
        raise BadFileError(f"it is {cause}") from None
    if not isinstance(value, dict):
        raise BadFileError("it is not a JSON object")
    if nesting(value) > DEEPEST_JSON:
        raise BadFileError(_TOO_DEEP)
    return value
