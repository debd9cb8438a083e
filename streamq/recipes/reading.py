"""Finds what --recipe names, and tells a file's dialect from its content."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from streamq import peer_words
from streamq.checkpoints.hand_written import BEFORE_JSON, BadTextError, load_json, load_toml
from streamq.checkpoints.name_search import BadRegexError
from streamq.containers.locations import Location, local_path
from streamq.errors import InputError
from streamq.recipes.dialects import (
    auto_round,
    axquant,
    compressed_config,
    jang_config,
    mlx_block,
    native,
    tensor_types,
)
from streamq.recipes.limits import LARGEST_NOT_JSON, checked
from streamq.recipes.pasted_text import read_unwrapped
from streamq.recipes.presets import PRESETS, preset_named
from streamq.recipes.recipe import BadRecipeError, Recipe
from streamq.sizes import format_size

# An object, or a member of one. TOML may also begin with a quoted key.
_JSON_START = re.compile(rf"""{BEFORE_JSON}(?:\{{|["'][^"'\n]*+["']\s*+:)""")
KINDS = (
    "an MLX config.json or its quantization block, an AXQuant execution manifest, a "
    "jang_config.json, a compressed-tensors or AutoRound config, a tensor-type file, a "
    "streamq manifest, or streamq's TOML"
)
_DIALECTS = (axquant, jang_config, compressed_config, auto_round, mlx_block)
_MOST_KEYS_SHOWN = 3
_ONCE_FILE_NAMES = ("FP8", "NVFP4", "W8A8")  # Presets that a release took for names of files.
_WHOLE_NUMBERS = {
    *("bits", "num_bits", "act_bits", "group_size", "act_group_size", "block_size"),
    *("block_structure", "iters", "version", "default", "codec", "layers"),
}

_Pairs = list[tuple[str, Any]]


class StoredRun(msgspec.Struct):
    """A streamq manifest, as far as repeating its run needs it."""

    version: int
    settings: dict[str, Any]


def read_recipe(location: Location, warnings: list[str] | None = None) -> Recipe | StoredRun:
    """It adds to `warnings` what concerns the file, and so must not be stored with the recipe."""
    preset = preset_named(location) if isinstance(location, str) else None
    if preset and not (preset.dialect in _ONCE_FILE_NAMES and Path(location).is_file()):
        return preset
    path = local_path(os.fspath(location))
    if not os.path.lexists(path):
        name = os.fspath(location)
        raise InputError(
            f"--recipe {name}: no such file, and no preset of that name. {_lead_for(name)}"
        )
    found_warnings: list[str] = []
    with explained(str(path)):
        found = _parse(read_unwrapped(path), found_warnings.append)
    if warnings is not None:
        warnings += (f"{path}: {each}." for each in found_warnings)
    return found


def _lead_for(name: str) -> str:
    if lead := peer_words.for_format(name):
        return lead
    presets = {preset.upper(): preset for preset in PRESETS}
    if near := difflib.get_close_matches(name.upper().replace("-", "_"), presets, 1):
        return f"Did you mean {presets[near[0]]}?"
    return "`streamq recipe --list` shows the presets."


def read_rule(text: str) -> Recipe:
    with explained(f"--rule {text!r}"):
        pattern, equals, codec = text.rpartition("=")
        if not equals:
            raise BadRecipeError("write it as PATTERN=CODEC, such as 'down_proj=affine-6-g64'")
        return native.read_option(pattern, codec)


def read_pasted(location: Location) -> str:
    """A file in a form other than JSON."""
    return _small(read_unwrapped(local_path(os.fspath(location)))).strip()


@contextmanager
def explained(place: str) -> Iterator[None]:
    try:
        yield
    except BadRecipeError as error:
        raise InputError(f"{place}: {error}.") from None
    except BadRegexError as error:
        raise InputError(f"{place}: {error}") from None
    except msgspec.ValidationError as error:
        raise InputError(
            f"{place}: {error}. Mend that; docs/reference/recipes.md has the keys."
        ) from None


def _parse(text: str, warn: Callable[[str], None]) -> Recipe | StoredRun:
    try:
        if _JSON_START.match(text):
            return _read_json(text, warn)
        if tensor_types.recognizes(_small(text)):
            return tensor_types.read(tensor_types.entries_of(text))
        return checked(native.read(_with_whole_numbers(load_toml(text))))
    except BadTextError as error:
        raise BadRecipeError(f"{error}. A recipe is {KINDS}") from None


def _small(text: str) -> str:
    if len(text) > LARGEST_NOT_JSON:
        limit = format_size(LARGEST_NOT_JSON)
        raise BadRecipeError(f"it is larger than {limit}, which only JSON may be. Check the path")
    return text


def _read_json(text: str, warn: Callable[[str], None]) -> Recipe | StoredRun:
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
        wrong = ", ".join(
            f"{key!r:.60} for {meant[key]}" for key in sorted(meant)[:_MOST_KEYS_SHOWN]
        )
        raise BadRecipeError(f"it has {wrong}. Write keys in lower case, with no spaces")
    if repeated and _differs(content, load_json(text, _first_of_each)):
        twice = ", ".join(f"{key!r:.200}" for key in sorted(repeated)[:_MOST_KEYS_SHOWN])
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


def _with_whole_numbers(value: Any, key: str = "") -> Any:
    """Many programs write 4 as 4.0. It changes `value` in place, since a recipe may be large."""
    if isinstance(value, dict):
        for name, member in value.items():
            if key or name not in jang_config.CARRIED:
                value[name] = _with_whole_numbers(member, name)
    elif isinstance(value, list):
        value[:] = [_with_whole_numbers(item, key) for item in value]
    elif isinstance(value, float) and key in _WHOLE_NUMBERS and value.is_integer():
        return int(value)
    return value


def _read(content: dict[str, Any]) -> Recipe | StoredRun:
    if content.get("format") == "streamq-manifest":
        return msgspec.convert(content, StoredRun)
    for dialect in _DIALECTS:
        if dialect.recognizes(content):
            recipe: Recipe = dialect.read(_with_whole_numbers(content))
            return recipe
    raise BadRecipeError(f"it holds no quantization settings that streamq reads. Give {KINDS}")
