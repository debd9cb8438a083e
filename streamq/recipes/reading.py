"""Finds what --recipe names, and tells a file's dialect from its content."""

import difflib
import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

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
from streamq.recipes.number_sets import MOST_NAMES, count_names
from streamq.recipes.pasted_text import unwrapped
from streamq.recipes.presets import PRESETS, preset_named
from streamq.recipes.recipe import BadRecipeError, Recipe
from streamq.sizes import MiB, format_size

_LARGEST = 256 * MiB
_JSON_DIALECTS = (axquant, jang_config, compressed_config, auto_round, mlx_block)
_KINDS = (
    "an MLX config.json or its quantization block, an AXQuant execution manifest, a "
    "jang_config.json, a compressed-tensors or AutoRound config, a tensor-type file, a "
    "streamq manifest, or streamq's TOML"
)


class StoredRun(msgspec.Struct):
    """A streamq manifest, as far as repeating its run needs it."""

    version: int
    settings: dict[str, Any]


def read_recipe(location: Location) -> Recipe | StoredRun:
    if isinstance(location, str) and (preset := preset_named(location)):
        return preset
    path = local_path(os.fspath(location))
    if not os.path.lexists(path):
        near = difflib.get_close_matches(os.fspath(location), PRESETS, 1)
        raise InputError(
            f"--recipe {os.fspath(location)}: no such file, and no preset of that name. "
            + (f"Did you mean {near[0]}?" if near else "`streamq recipe --list` shows the presets.")
        )
    with explained(str(path)):
        recipe = _parse(read_pasted(location))
        if isinstance(recipe, Recipe):
            names = (name for rule in recipe.rules for name in rule.tensors)
            if sum(map(count_names, names)) > MOST_NAMES:
                raise BadRecipeError(f"it names over {MOST_NAMES:,} tensors. Use name patterns")
        return recipe


def read_rule(text: str) -> Recipe:
    with explained(f"--rule {text!r}"):
        pattern, equals, codec = text.rpartition("=")
        if not equals:
            raise BadRecipeError("write it as PATTERN=CODEC, such as 'down_proj=affine-6-g64'")
        return native.read_option(pattern, codec)


def read_pasted(location: Location) -> str:
    try:
        with local_path(os.fspath(location)).open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise BadRecipeError(f"{error.strerror}. Give a file that can be read") from None
    if len(data) > _LARGEST:
        raise BadRecipeError(f"it is larger than {format_size(_LARGEST)}. Check the path")
    return unwrapped(data)


@contextmanager
def explained(place: str) -> Iterator[None]:
    try:
        yield
    except BadRecipeError as error:
        raise InputError(f"{place}: {error}.") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{place}: {error}. Mend that; docs/recipes.md has the keys.") from None


def _parse(text: str) -> Recipe | StoredRun:
    if tensor_types.recognizes(text):
        return tensor_types.read(tensor_types.entries_of(text))
    is_json = text.startswith(("{", '"'))
    # A block that was cut out of a config often comes with its key.
    whole = f"{{{text.removesuffix(',')}}}" if text.startswith('"') else text
    try:
        content = json.loads(whole, parse_constant=str) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRecipeError(
            f"it is not valid {'JSON' if is_json else 'TOML'} ({error}). A recipe is {_KINDS}"
        ) from None
    if not is_json:
        return native.read(content)
    if content.get("format") == "streamq-manifest":
        return msgspec.convert(content, StoredRun)
    for dialect in _JSON_DIALECTS:
        if dialect.recognizes(content):
            recipe: Recipe = dialect.read(content)
            return recipe
    raise BadRecipeError(f"it holds no quantization settings that streamq reads. Give {_KINDS}")
