"""Finds what --recipe names, and tells a file's dialect from its content."""

import difflib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from streamq.checkpoints.hand_written import JSON_COMMENT, BadTextError, load_toml
from streamq.checkpoints.regexes import BadRegexError
from streamq.containers.locations import Location, local_path
from streamq.errors import InputError
from streamq.recipes.dialects import native, tensor_types
from streamq.recipes.json_recipes import KINDS, read_json
from streamq.recipes.json_recipes import StoredRun as StoredRun
from streamq.recipes.limits import LARGEST_NOT_JSON, checked
from streamq.recipes.pasted_text import read_unwrapped
from streamq.recipes.presets import PRESETS, preset_named
from streamq.recipes.recipe import BadRecipeError, Recipe
from streamq.sizes import format_size

# An object, or a member of one. TOML may also begin with a quoted key.
_JSON_START = re.compile(rf"""(?:\s++|{JSON_COMMENT})*+(?:\{{|["'][^"'\n]*+["']\s*+:)""")


def read_recipe(location: Location, warnings: list[str] | None = None) -> Recipe | StoredRun:
    """It adds to `warnings` what concerns the file, and so must not be stored with the recipe."""
    if isinstance(location, str) and (preset := preset_named(location)):
        return preset
    path = local_path(os.fspath(location))
    if not os.path.lexists(path):
        near = difflib.get_close_matches(os.fspath(location), PRESETS, 1)
        raise InputError(
            f"--recipe {os.fspath(location)}: no such file, and no preset of that name. "
            + (f"Did you mean {near[0]}?" if near else "`streamq recipe --list` shows the presets.")
        )
    doubts: list[str] = []
    with explained(str(path)):
        found = _parse(read_unwrapped(path), doubts.append)
    if warnings is not None:
        warnings += (f"{path}: {doubt}." for doubt in doubts)
    return found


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
            return read_json(text, warn)
        if tensor_types.recognizes(_small(text)):
            return tensor_types.read(tensor_types.entries_of(text))
        return checked(native.read(load_toml(text)))
    except BadTextError as error:
        raise BadRecipeError(f"{error}. A recipe is {KINDS}") from None


def _small(text: str) -> str:
    if len(text) > LARGEST_NOT_JSON:
        limit = format_size(LARGEST_NOT_JSON)
        raise BadRecipeError(f"it is larger than {limit}, which only JSON may be. Check the path")
    return text
