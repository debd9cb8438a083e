"""Tells the JSON dialects apart, and tells of a file that can be read in two ways."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from streamq.checkpoints.hand_written import load_json
from streamq.recipes.dialects import auto_round, axquant, compressed_config, jang_config, mlx_block
from streamq.recipes.limits import checked
from streamq.recipes.recipe import BadRecipeError, Recipe

KINDS = (
    "an MLX config.json or its quantization block, an AXQuant execution manifest, a "
    "jang_config.json, a compressed-tensors or AutoRound config, a tensor-type file, a "
    "streamq manifest, or streamq's TOML"
)
_DIALECTS = (axquant, jang_config, compressed_config, auto_round, mlx_block)
_MOST_DOUBTS = 3

_Pairs = list[tuple[str, Any]]


class StoredRun(msgspec.Struct):
    """A streamq manifest, as far as repeating its run needs it."""

    version: int
    settings: dict[str, Any]


def read_json(text: str, warn: Callable[[str], None]) -> Recipe | StoredRun:
    """The dialects skip keys that they do not know, and JSON hides all but the last of a key."""
    keys: set[str] = set()
    repeated: set[str] = set()

    def noted(pairs: _Pairs) -> dict[str, Any]:
        members = dict(pairs)
        keys.update(members)
        if len(members) < len(pairs):
            repeated.update(k for k, n in Counter(key for key, _ in pairs).items() if n > 1)
        return members

    content = load_json(text, noted)
    meant = {key: usual for key in keys if (usual := key.strip().lower()) != key}
    if meant:
        known = _known_keys()
        meant = {key: usual for key, usual in meant.items() if usual in known}
    if meant and _differs(content, load_json(text, lambda p: {meant.get(k, k): v for k, v in p})):
        wrong = ", ".join(f"{key!r:.60} for {meant[key]}" for key in sorted(meant)[:_MOST_DOUBTS])
        raise BadRecipeError(f"it has {wrong}. Write keys in lower case, with no spaces")
    if repeated and _differs(content, load_json(text, _first_of_each)):
        twice = ", ".join(f"{key!r:.200}" for key in sorted(repeated)[:_MOST_DOUBTS])
        warn(f"it gives {twice} twice, with different values. As in its own tool, the last wins")
    found = _read(content)
    return checked(found) if isinstance(found, Recipe) else found


def _first_of_each(pairs: _Pairs) -> dict[str, Any]:
    return dict(pairs) | dict(reversed(pairs))


def _known_keys() -> set[str]:
    shapes = (each for dialect in _DIALECTS for each in vars(dialect).values())
    fields = {key for shape in shapes for key in getattr(shape, "__struct_fields__", ())}
    return fields | {"quant_method", "quantization_config", "text_config"}


def _differs(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether the two decide differently. A whole config holds much that decides nothing."""

    def outcome(content: dict[str, Any]) -> object:
        try:
            found = _read(content)
        except (BadRecipeError, msgspec.ValidationError):
            return None
        return replace(found, sections={}, notes=()) if isinstance(found, Recipe) else found

    return outcome(first) != outcome(second)


def _read(content: dict[str, Any]) -> Recipe | StoredRun:
    if content.get("format") == "streamq-manifest":
        return msgspec.convert(content, StoredRun)
    for dialect in _DIALECTS:
        if dialect.recognizes(content):
            recipe: Recipe = dialect.read(content)
            return recipe
    raise BadRecipeError(f"it holds no quantization settings that streamq reads. Give {KINDS}")
