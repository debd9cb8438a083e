"""A model family as data. docs/reference/family-files.md describes the keys of its file."""

import functools
import importlib
import tomllib
from pathlib import Path
from typing import Any, Literal

import msgspec

from streamq.checkpoints.name_search import NameSearch
from streamq.checkpoints.regexes import BadRegexError
from streamq.errors import InputError
from streamq.models.family_logic import FamilyLogic
from streamq.models.roles import Role

_FOLDER = Path(__file__).parents[1] / "families"


class WeightSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One kind of weight. Names may hold {layer} and {expert}."""

    role: Role
    names: tuple[str, ...] = ()
    shape: tuple[str, ...] = ()  # Each dimension is a product of numbers and config keys.
    fused: tuple[str, ...] = ()  # Tensors that hold this weight for all experts.
    half: Literal[0, 1] | None = None  # Its half of each expert's rows in a fused tensor,
    interleaved: bool = False  # or its even or odd rows.
    transposed: tuple[str, ...] = ()  # Those of `fused` that store each expert as [in, out].
    half_of: dict[str, Literal[0, 1]] = {}  # Where only other tensors than `fused` hold two halves.
    view: str | None = None  # Or the family's logic says where it lies in its tensor.
    add: float = 0.0  # What mlx-lm's model needs added to it.
    layers: Literal["all", "dense", "sparse"] = "all"
    only_if: str | None = None  # The weight exists only if this config key is true,
    unless: str | None = None  # or only if this one is false,
    optional: bool = False  # or a checkpoint may just lack it.
    mlx: str | None = None  # Its name in mlx-lm, where that is not the first of `names`.
    jang: str | None = None  # Its name in folders from JANG's converter, where that is not `mlx`.
    raw: bool = False  # Whether mlx-lm has no quantized form of it.

    @property
    def per_layer(self) -> bool:
        return "{layer}" in (self.names + self.fused)[0]

    @property
    def per_expert(self) -> bool:
        return bool(self.fused) or "{expert}" in self.names[0]

    @property
    def mlx_name(self) -> str:
        return self.mlx or self.names[0]


class MlxLimits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Config values that mlx-lm's model of the family takes for granted."""

    assumes: dict[str, Any] = {}  # With any other value it loads, and computes something else.
    requires: dict[str, Any] = {}  # With any other value it does not load.
    derives_head_dim: bool = False
    prefix: str = ""  # Before every name.
    runtime: str = "mlx-lm 0.32"


class Family(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    weights: dict[str, WeightSpec]
    model_types: tuple[str, ...] = ()  # Others that mean this family.
    defaults: dict[str, Any] = {}  # transformers' values for keys that a config may omit.
    aliases: dict[str, str] = {}  # From another spelling of a config key to the one we use.
    experts: str | None = None  # The config key that counts the experts.
    layer_prefix: str = "model.layers."
    # Multi-token prediction layers that are stored apart, and that a target may keep. The specs
    # see them as layers from num_hidden_layers up.
    prediction_prefix: str | None = None
    renames: dict[str, str] = {}  # From another prefix of tensor names to the one in `weights`.
    drop: dict[str, str] = {}  # From a regex over tensor names to the reason.
    mlx: MlxLimits = MlxLimits()
    module: str | None = None  # The file in families/ whose class Logic the family needs.

    @property
    def logic(self) -> FamilyLogic:
        return _logic(self.module)

    def why_dropped(self, name: str, search: NameSearch) -> str | None:
        try:
            pattern = search.first(self.drop, name)
        except BadRegexError as error:
            raise InputError(f"The family {self.name}: drop {error}") from None
        return None if pattern is None else self.drop[pattern]

    def renamed(self, name: str) -> str:
        other = next(filter(name.startswith, self.renames), None)
        return name if other is None else self.renames[other] + name.removeprefix(other)


@functools.cache
def _logic(module: str | None) -> FamilyLogic:
    if module is None:
        return FamilyLogic()
    logic: FamilyLogic = importlib.import_module(f"streamq.families.{module}.config").Logic()
    return logic


def family_names() -> list[str]:
    return sorted(path.parent.name for path in _FOLDER.glob("*/family.toml"))


def family_of(model_type: object) -> Family | None:
    if model_type in family_names():
        return load_family(model_type)
    families = map(load_family, family_names())
    return next((family for family in families if model_type in family.model_types), None)


@functools.cache
def load_family(name: str) -> Family:
    return msgspec.convert({**_read(name), "name": name}, Family)


def _read(name: str) -> dict[str, Any]:
    file = f"parts/{name[1:]}.toml" if name.startswith("_") else f"{name}/family.toml"
    return with_bases(tomllib.loads((_FOLDER / file).read_text(encoding="utf-8")))


def base_names() -> list[str]:
    """What `extends` may name: the families, and the parts that they share."""
    parts = (path.stem for path in _FOLDER.glob("parts/[!.]*.toml"))
    return sorted([*(f"_{part}" for part in parts if part != "decoder_gguf"), *family_names()])


def with_bases(own: dict[str, Any]) -> dict[str, Any]:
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
