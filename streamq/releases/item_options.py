"""Gives each output those of a release's options that its target takes."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from streamq.checkpoints.card import base_name
from streamq.errors import InputError
from streamq.planning.options import Options
from streamq.recipes.schemes import SCHEMES, regrouped
from streamq.releases.items import Item
from streamq.targets import TARGETS

_FILES = ("recipe", "family", "imatrix", "text")
_KEPT = {"--method", "--shard-size", "--override-kv"}
_NOT_SHOWN = ("source", "output", "revision", "strict")  # They change no byte, or go elsewhere.


def _has_groups(item: Item, size: int) -> bool:
    scheme = SCHEMES.get(item.options.get("recipe", ""))
    return item.target not in ("gguf", "jang") and (not scheme or bool(regrouped(scheme, size)))


_TAKES: dict[str, Callable[[Item, Options], bool]] = {
    "runtime": lambda item, given: given.runtime in TARGETS[item.target].runtimes,
    "text_only": lambda item, _: item.target in ("gguf", "jang", "mlx"),
    "group_size": lambda item, given: _has_groups(item, given.group_size or 0),
    "pre_tokenizer": lambda item, _: item.target == "gguf",
    "override_kv": lambda item, _: item.target == "gguf",
    "kv_cache": lambda item, _: item.target == "compressed-tensors",
}
_UNSET = Options("")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def refuse_idle_options(common: Options, items: Sequence[Item]) -> None:
    for name, takes in _TAKES.items():
        if getattr(common, name) and not any(takes(item, common) for item in items):
            raise InputError(f"No output of --make takes that {_flag(name)}. Leave it out.")


def options_for(item: Item, common: Options, shard_size: int | None) -> Options:
    """`shard_size` is the release's choice, which the user's outranks."""
    unset = {
        name: getattr(_UNSET, name) for name, takes in _TAKES.items() if not takes(item, common)
    }
    own: dict[str, Any] = {**unset, **item.options, "shard_size": common.shard_size or shard_size}
    if common.imatrix is not None and item.target != "gguf":  # Alone, it would mean GGUF.
        own["to"] = item.target
    return dataclasses.replace(common, **own)


def flags_of(options: Options) -> Iterator[str]:
    """Of a file, only its name, since they go on the card."""
    for name in (field.name for field in dataclasses.fields(Options)):
        value = getattr(options, name)
        if name in _NOT_SHOWN or not value:
            continue
        if value is True:
            yield _flag(name)
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            yield _flag(name)
            yield base_name(os.fspath(each)) if name in _FILES else str(each)


def with_kept(flags: list[str], earlier: list[str]) -> list[str]:
    """A finished output keeps these from its earlier command, where the new one is silent."""
    pairs = itertools.pairwise(earlier)
    return [*flags, *(word for own in pairs if own[0] in _KEPT - {*flags} for word in own)]
