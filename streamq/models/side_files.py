"""Which of a model's other files travel with its weights."""

import re
from collections.abc import Iterator

from streamq.containers.folder import Entry, Folder, Span
from streamq.containers.safetensors_file import LFS_POINTER
from streamq.sizes import MiB

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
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
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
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


def is_side_file(name: str, entry: Entry) -> bool:
    return (
        not entry.is_folder
        and name.isprintable()  # Bytes that are not UTF-8 cannot go into a manifest.
        and entry.size <= _LARGEST
        and bool(_WANTED.fullmatch(name))
        and not _ABOUT_OLD_WEIGHTS.fullmatch(name)
    )


def unusable_side_files(folder: Folder, entries: dict[str, Entry]) -> Iterator[str]:
    """A model with a stand-in for its tokenizer would look finished, and not load."""
    for name, entry in entries.items():
        is_small = entry.size < _LARGEST_POINTER
        if (is_small or name in _ESSENTIAL) and (problem := _problem(folder, name, entry.size)):
            yield f"{name}: {problem}"


def _problem(folder: Folder, name: str, size: int) -> str | None:
    if not size:
        if folder.stat(name) is None:
            return "it is a link to nothing"
        return "it is empty" if name in _ESSENTIAL else None
    start = max(0, size - _LARGEST_POINTER)
    ending = folder.read(Span(name, start, size - start)).tobytes()
    if not start and (problem := lfs_problem(ending)):
        return problem
    if name in _ESSENTIAL and ending.rstrip(b" \t\r\n\0")[-1:] not in (b"}", b""):
        return f"it is truncated or malformed: its {size:,} bytes do not end as JSON does"
    return None


def lfs_problem(data: bytes) -> str | None:
    """Of a whole file."""
    if not data.startswith(LFS_POINTER):
        return None
    stated = re.search(rb"\nsize ([0-9]{1,18})\b", data)
    sizes = f": expected {int(stated[1]):,} bytes, found {len(data):,}" if stated else ""
    return f"it is a Git LFS pointer (run `git lfs pull`){sizes}"
