"""A model family as data: the files in families/. docs/architecture.md describes their keys."""

import functools
import tomllib
from pathlib import Path
from typing import Any, Literal

import msgspec

from streamq.models.roles import Role

_FOLDER = Path(__file__).parent / "families"


class WeightSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One kind of weight. Names may hold {layer} and {expert}."""

    role: Role
    names: tuple[str, ...] = ()
    shape: tuple[str, ...] = ()  # Each dimension is a product of config keys.
    fused: tuple[str, ...] = ()  # Tensors that hold this weight for all experts.
    half: Literal[0, 1] | None = None  # Its half of each expert's rows in a fused tensor.
    layers: Literal["all", "dense", "sparse"] = "all"
    only_if: str | None = None  # The weight exists only if this config key is true,
    unless: str | None = None  # or only if this one is false.
    mlx: str | None = None  # Its name in mlx-lm, where that is not the first of `names`.

    @property
    def per_layer(self) -> bool:
        return "{layer}" in (self.names + self.fused)[0]

    @property
    def per_expert(self) -> bool:
        return bool(self.fused) or "{expert}" in self.names[0]


class MlxLimits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Config values that mlx-lm's model of the family takes for granted."""

    assumes: dict[str, Any] = {}  # With any other value it loads, and computes something else.
    requires: dict[str, Any] = {}  # With any other value it does not load.
    derives_head_dim: bool = False


class Family(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    weights: dict[str, WeightSpec]
    defaults: dict[str, Any] = {}  # transformers' values for keys that a config may omit.
    aliases: dict[str, str] = {}  # From another spelling of a config key to the one we use.
    experts: str | None = None  # The config key that counts the experts.
    drop: dict[str, str] = {}  # From a regex over tensor names to the reason.
    mlx: MlxLimits = MlxLimits()


def family_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("[!_]*.toml"))


@functools.cache
def load_family(name: str) -> Family:
    return msgspec.convert({**_read(name), "name": name}, Family)


def _read(name: str) -> dict[str, Any]:
    own = tomllib.loads((_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    merged: dict[str, Any] = {}
    for layer in (*map(_read, own.pop("extends", [])), own):
        merged = _merge(merged, layer)
    return merged


def _merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged
