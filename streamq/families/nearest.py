"""For a model type that streamq lacks: the nearest family, what differs, and a family file."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError, printable
from streamq.families.generic import generic_role
from streamq.families.matching import stored_forms
from streamq.families.model_types import config_in
from streamq.families.registry import family_in, family_names, load_family
from streamq.models.config import model_type_of, text_model
from streamq.models.family import Family, WeightSpec
from streamq.models.weights import layer_in

_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")
_MOST_KINDS, _MOST_NAMED = 400, 5
# Of a config, but not of what the model computes.
_HOUSEKEEPING = re.compile(
    r"_.*|.*(_token_id|dropout|dtype|_version|_loss\w*)|architectures|auto_map|initializer_range"
    r"|model_type|output_\w+|pretraining_tp|use_cache"
)


@dataclass(frozen=True)
class Nearest:
    family: Family
    extra: dict[str, StoredTensor]  # By the template of their names, which the family lacks.
    absent: list[str]  # The keys of the weights that the family needs.
    foreign_keys: list[str]
    absent_keys: list[str]

    @property
    def distance(self) -> tuple[int, int]:
        tensors = len(self.extra) + len(self.absent)
        return tensors, len(self.foreign_keys) + len(self.absent_keys)

    def describe(self) -> str:
        weights = self.family.weights
        differences = {
            "Further tensors": list(self.extra),
            "Absent tensors": [(weights[key].names + weights[key].fused)[0] for key in self.absent],
            "Config keys that it does not read": self.foreign_keys,
            "Absent config keys": self.absent_keys,
        }
        listed = (f" {title}: {_some(names)}." for title, names in differences.items() if names)
        return f"The nearest family is {self.family.name}.{''.join(listed)}"


def nearest_family(checkpoint: Checkpoint) -> Nearest | None:
    """None for a model that has a family, or that is like none."""
    given = text_model(checkpoint.config or {})
    layers = given.get("num_hidden_layers")
    if type(layers) is not int or family_in(checkpoint.config or {}):
        return None
    kinds = {
        _template(name): stored
        for name, stored in reversed(checkpoint.tensors.items())
        if (layer_in(name) or 0) < layers
    }
    if len(kinds) > _MOST_KINDS:
        return None
    found = (_compared(checkpoint, kinds, load_family(name)) for name in family_names())
    best = min(found, key=lambda each: each.distance)
    return best if len(best.extra) < len(kinds) else None


def _template(name: str) -> str:
    words = iter(("{layer}", "{expert}"))
    return _NUMBER.sub(lambda number: next(words, number[0]), name)


def _compared(checkpoint: Checkpoint, kinds: dict[str, StoredTensor], family: Family) -> Nearest:
    names = {family.renamed(name): stored for name, stored in kinds.items()}
    forms = {key: stored_forms(family, spec, False) for key, spec in family.weights.items()}
    known = {name for own in forms.values() for name in own}
    extra = {
        name: stored
        for name, stored in sorted(names.items())
        if name not in known and not any(re.search(pattern, name) for pattern in family.drop)
    }
    needed = {key: spec for key, spec in family.weights.items() if _is_usual(spec)}
    given = text_model(checkpoint.config or {})
    read = {*family.defaults, *family.aliases, *family.aliases.values(), "num_hidden_layers"}
    read |= {"rope_parameters", "rope_scaling", *family.mlx.assumes, *family.mlx.requires}
    read |= {key for spec in family.weights.values() for key in _sizes_of(spec)}
    available = {*given, *family.defaults, "head_dim", "num_key_value_heads"}
    with suppress(InputError):  # Then the config itself says which weights there are.
        config = config_in(checkpoint.config or {}, "", family)
        layers = range(min(config.layers, 256))
        needed = {
            key: spec
            for key, spec in family.weights.items()
            if any(config.has_weight(spec, n) for n in (layers if spec.per_layer else [None]))
            if not spec.optional
        }
        available |= {key for n in layers for key in config.at(n).values}
    return Nearest(
        family,
        extra,
        [key for key in needed if names.keys().isdisjoint(forms[key])],
        sorted(key for key in given.keys() - read if not _HOUSEKEEPING.fullmatch(key)),
        sorted({key for spec in needed.values() for key in _sizes_of(spec)} - available),
    )


def _is_usual(spec: WeightSpec) -> bool:
    return not (spec.only_if or spec.unless or spec.optional)


def _sizes_of(spec: WeightSpec) -> Iterator[str]:
    return (key for size in spec.shape for key in size.split("*") if not key.isdecimal())


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return ", ".join(f"{name:.120}" for name in names[:_MOST_NAMED]) + more


def family_file(checkpoint: Checkpoint, nearest: Nearest) -> list[str]:
    """Its lines. Roles and shapes are guesses from names and sizes."""
    given = text_model(checkpoint.config or {})
    lines = [f"name = {_quoted(model_type_of(checkpoint))}", f'extends = ["{nearest.family.name}"]']
    if nearest.absent:
        lines += ["", "[weights]", *(f"{key} = false" for key in nearest.absent)]
    for template, stored in nearest.extra.items():
        key = re.sub(r"\W+", "_", template.rpartition("}.")[2].removesuffix(".weight"), flags=re.A)
        key = f"expert_{key}" if "{expert}" in template else key
        while key in nearest.family.weights or f"[weights.{key}]" in lines:
            key += "_"
        lines += [
            "",
            f"[weights.{key}]",
            f'role = "{generic_role(stored.name, stored.shape)}"',
            f"names = [{_quoted(template)}]",
            f"shape = [{', '.join(_quoted(_key_for(size, given)) for size in stored.shape)}]",
            *(["optional = true  # Until you say which layers have it."] * ("{" in template)),
        ]
    return lines


def _key_for(size: int, given: dict[str, Any]) -> str:
    keys = (key for key, value in given.items() if type(value) is int and value == size)
    named = sorted(key for key in keys if re.fullmatch(r"\w+(size|dim|heads|experts|rank)", key))
    return "hidden_size" if "hidden_size" in named else named[0] if len(named) == 1 else str(size)


def _quoted(text: str) -> str:
    return json.dumps(printable(text), ensure_ascii=False)
