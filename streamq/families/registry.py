"""Finds the families, and reads their folders. Each file but family.toml is optional.

| family.toml   | The weights, the config's defaults, and what mlx-lm wants: a `Family`   |
| config.py     | A class `Logic`, for what that data cannot say                          |
| gguf.toml     | What llama.cpp wants: an `Architecture`                                 |
| gguf.py       | Functions `describe` and `place`, for what that data cannot say         |
| quirks.toml   | What other runtimes do with its model types: `Quirks`                   |
| arithmetic.py | What its layers compute, for the estimate of importance                 |

`extends` names other families, or `_NAME` for parts/NAME.family.toml or parts/NAME.gguf.toml.
"""

import functools
import importlib
import tomllib
from pathlib import Path
from typing import Any, Literal

import msgspec

from streamq.models.config import text_model
from streamq.models.family import Family

FOLDER = Path(__file__).parent

Kind = Literal["family", "gguf"]


def family_names(kind: Kind = "family") -> list[str]:
    """Of those that have this kind of file."""
    return sorted(path.parent.name for path in FOLDER.glob(f"*/{kind}.toml"))


def base_names() -> list[str]:
    """What a family file's `extends` may name."""
    parts = (path.name.partition(".")[0] for path in FOLDER.glob("parts/[!.]*.family.toml"))
    return sorted([*(f"_{part}" for part in parts), *family_names()])


def family_of(model_type: object) -> Family | None:
    names = family_names()
    if model_type in names:
        return load_family(model_type)
    claims = (name for name in names if model_type in _file(name, "family").get("model_types", ()))
    return next(map(load_family, claims), None)


def family_in(config: dict[str, Any]) -> Family | None:
    """That of the language model of a config.json."""
    outer = config.get("model_type")
    wrapped = (n for n in family_names() if outer in _file(n, "family").get("wrappers", ()))
    return family_of(text_model(config).get("model_type")) or next(map(load_family, wrapped), None)


@functools.cache
def load_family(name: str) -> Family:
    return msgspec.convert({**read_merged(name, "family"), "name": name}, Family)


@functools.cache
def read_merged(name: str, kind: Kind) -> dict[str, Any]:
    """The code beside the file goes under `module`, and is inherited like any other value."""
    own, code = dict(_file(name, kind)), "config" if kind == "family" else "gguf"
    if (FOLDER / name / f"{code}.py").is_file():
        module = importlib.import_module(f"streamq.families.{name}.{code}")
        own["module"] = module.Logic() if kind == "family" else module
    return with_bases(own, kind)


def with_bases(own: dict[str, Any], kind: Kind = "family") -> dict[str, Any]:
    """A file's tables add to those of the files that it extends; its other values replace."""
    bases = [read_merged(name, kind) for name in own.get("extends", [])]
    merged = functools.reduce(_merge, [{}, *bases, own])
    merged.pop("extends", None)
    return merged


def _merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged


@functools.cache
def _file(name: str, kind: Kind) -> dict[str, Any]:
    file = f"parts/{name[1:]}.{kind}.toml" if name.startswith("_") else f"{name}/{kind}.toml"
    return tomllib.loads((FOLDER / file).read_text(encoding="utf-8"))
