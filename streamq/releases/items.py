"""What --make lists, and where each output goes, by the customs of the Hub."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from streamq.containers.gguf_output import SUFFIX
from streamq.containers.locations import Location, local_path
from streamq.errors import InputError
from streamq.planning.options import Options, settings_from
from streamq.recipes.presets import PRESETS, llama_cpp, preset_named
from streamq.targets import TARGETS

LADDERS = {
    "gguf": ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ2_M"),
    "mlx": ("mlx-8", "mlx-6", "mlx-5", "mlx-4", "mlx-3"),
}
_WITHOUT_IMPORTANCE = {"IQ2_M": "Q2_K"}
_TARGET = "|".join(map(re.escape, TARGETS))
_BITS = re.compile(rf"({_TARGET})-([0-9]{{1,2}})(?:bit)?", re.IGNORECASE)
_BUDGET = re.compile(rf"(?:({_TARGET})-)?([0-9.]{{1,20}})(bpw|[kmgt]i?b?)", re.IGNORECASE)
_PREFIXES = {"gguf": "", "mlx": "MLX-", "jang": "JANG-", "auto-round": "AutoRound-"}
_SPELLINGS = {"FP8_DYNAMIC": "FP8-dynamic", "FP8_BLOCK": "FP8-block"}
_LONGEST_NAME = 96  # Of a repository.


@dataclass(frozen=True)
class Item:
    label: str
    target: str
    options: dict[str, Any]  # The keywords of `quantize` that say what it is.
    stand_in: "Item | None" = None  # In a ladder, for a job that has no importance.

    def path(self, name: str) -> str:
        """In the release. Its first step is a repository."""
        name = name[: _LONGEST_NAME - max(len(self.label), len("GGUF")) - 1].rstrip("-.")
        if self.target == "gguf":
            return f"{name}-GGUF/{name}-{self.label}{SUFFIX}"
        return f"{name}-{self.label}"


def hub_name(text: str) -> str:
    """With only what the Hub allows in a repository's name. It may come out empty."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)
    return re.sub(r"([-.])[-.]+", r"\1", plain)[:_LONGEST_NAME].strip("-.")


def items_of(make: Location | Sequence[Location]) -> list[Item]:
    items: dict[tuple[bool, str], Item] = {}
    for item in (item for word in _words(make) for item in _expanded(word)):
        first = items.setdefault(key := (item.target == "gguf", item.label.casefold()), item)
        if first.options != item.options:
            raise InputError(
                f"--make has two different outputs that would both be named {item.label}. Rename "
                "a recipe file, or leave one out."
            )
        if not item.stand_in:  # What is asked for by name gets no substitute.
            items[key] = item
    if not items:
        raise InputError("--make lists nothing. Give a list such as gguf,mlx-4,W4A16.")
    return list(items.values())


def _words(make: Location | Sequence[Location]) -> Iterator[Location]:
    for given in [make] if isinstance(make, str | os.PathLike) else make:
        if isinstance(given, str) and not os.path.isfile(given):  # noqa: PTH113
            yield from filter(None, map(str.strip, given.split(",")))
        else:
            yield given


def _expanded(word: Location) -> list[Item]:
    if not isinstance(word, str) or word.lower() not in LADDERS:
        return [_item(word)]
    return [
        replace(_item(step), stand_in=_item(other) if other else None)
        for step in LADDERS[word.lower()]
        for other in [_WITHOUT_IMPORTANCE.get(step)]
    ]


def _item(word: Location) -> Item:
    text = word if isinstance(word, str) else ""
    if (preset := preset_named(text)) and preset.target:
        label = _SPELLINGS.get(preset.dialect, preset.dialect)
        return _labelled(label, preset.target, recipe=preset.dialect)
    if found := _BITS.fullmatch(text):
        target, bits = found[1].lower(), int(found[2])
        if target == "gguf" and bits in llama_cpp.FOR_BITS:
            return _item(llama_cpp.FOR_BITS[bits])
        return _labelled("bf16" if bits == 16 else f"{bits}bit", target, to=target, bits=bits)
    if found := _BUDGET.fullmatch(text):
        target, number, unit = (found[1] or "gguf").lower(), found[2], found[3]
        if unit.lower() == "bpw":
            return _labelled(f"{number}bpw", target, to=target, bpw=number)
        size = number + unit.upper().replace("I", "i")
        return _labelled(size, target, to=target, size=size)
    if not (path := local_path(word)).is_file():
        raise InputError(f"--make {os.fspath(word)}: {_lead_for(text)}")
    target = settings_from(Options("", recipe=path))[0].to
    return _labelled(hub_name(Path(path).stem) or "recipe", target, recipe=path)


def _labelled(label: str, target: str, **options: Any) -> Item:
    prefix = _PREFIXES.get(target, "")
    has_it = label.upper().startswith(prefix.upper().rstrip("-"))
    return Item(hub_name(label if has_it else prefix + label), target, options)


def _lead_for(text: str) -> str:
    known = {name.lower(): name for name in (*PRESETS, *LADDERS, *LADDERS["mlx"])}
    near = difflib.get_close_matches(text.lower(), known, 1, 0.75)
    return (
        f"no such preset or file.{f' Did you mean {known[near[0]]}?' if near else ''} The list "
        "takes gguf, mlx, presets (`streamq recipe --list`), mlx-4, sizes such as gguf-48GB or "
        "mlx-3.5bpw, and recipe files."
    )
