"""--family FILE: a family in the format of a family.toml, checked as a stranger's file."""

import json
import string
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from streamq.checkpoints.hand_written import BadTextError, load_toml
from streamq.checkpoints.name_search import BadRegexError, check_regex
from streamq.errors import InputError, bulleted
from streamq.families.registry import base_names, with_bases
from streamq.models.family import Family, WeightSpec
from streamq.sizes import MiB, format_size

VERSION = 1
LARGEST_FAMILY = MiB
MOST_BASES = MOST_DROPS = 200
LONGEST_SHAPE = 200  # In characters.
_EXPERT_DIGITS = 5
_LARGEST_ADD = 65504  # Beyond it, every sum overflows in F16.
_CURE = "Mend it; docs/reference/family-files.md describes the keys."


def parse_family(text: str, place: str) -> Family:
    if len(text) > LARGEST_FAMILY:
        raise InputError(f"{place} is larger than {format_size(LARGEST_FAMILY)}. Check the path.")
    try:
        own = load_toml(text)
        if isinstance(version := own.pop("version", VERSION), int) and version > VERSION:
            raise InputError(
                f"{place} has version {version}, from a newer streamq. Upgrade streamq."
            )
        if not (problems := list(_forbidden(own))):
            inherited = with_bases({"extends": own.get("extends", [])}).get("defaults", {})
            family = msgspec.convert(
                {"name": "custom", **_without_removed(with_bases(own))}, Family
            )
            problems = [*_value_problems(family, inherited), *_problems(family)]
    except (BadTextError, msgspec.ValidationError) as error:
        raise InputError(f"{place} is not a family file: {error}. {_CURE}") from None
    if problems:
        raise InputError(f"{place} is not a usable family:{bulleted(problems)}{_CURE}")
    return family


def _forbidden(own: dict[str, Any]) -> Iterator[str]:
    bases = own.get("extends", [])
    if isinstance(bases, list) and len(bases) > MOST_BASES:
        yield f"extends lists over {MOST_BASES} files"
    elif not isinstance(bases, list) or not all(base in base_names() for base in bases):
        yield f"extends is not a list drawn from {', '.join(base_names())}"
    if isinstance(drops := own.get("drop"), dict) and len(drops) > MOST_DROPS:
        yield f"drop has over {MOST_DROPS} patterns"
    weights = own.get("weights")
    specs = weights.values() if isinstance(weights, dict) else ()
    if "module" in own or any(isinstance(spec, dict) and "view" in spec for spec in specs):
        yield "module and view name streamq's own code, so they can only be inherited"


def _without_removed(merged: dict[str, Any]) -> dict[str, Any]:
    """`weights.NAME = false` takes away a weight of a base."""
    if isinstance(weights := merged.get("weights"), dict):
        merged["weights"] = {key: spec for key, spec in weights.items() if spec is not False}
    return merged


def _value_problems(family: Family, inherited: dict[str, Any]) -> Iterator[str]:
    limits = family.mlx
    tables = (
        ("defaults", family.defaults),
        ("assumes", limits.assumes),
        ("requires", limits.requires),
    )
    for table, values in tables:
        for key, value in values.items():
            try:
                json.dumps(value, allow_nan=False)
            except (TypeError, ValueError):
                yield f"{table}.{key} holds a date, a time, nan or inf, which a config cannot"
    for key, usual in {"rope_parameters": {}, "rope_scaling": {}, **inherited}.items():
        if _kind(family.defaults.get(key, usual)) != _kind(usual):
            yield f"defaults.{key} must be {_kind(usual)}"


def _kind(value: object) -> str:
    kinds = {dict: "a table", list: "a list", str: "a string", bool: "true or false"}
    return kinds.get(type(value), "a number")


def _problems(family: Family) -> Iterator[str]:
    if family.experts and family.experts.isdecimal() and len(family.experts) > _EXPERT_DIGITS:
        yield f"experts is a number of over {_EXPERT_DIGITS} digits"
    for pattern in family.drop:
        try:
            check_regex(pattern)
        except BadRegexError as error:
            yield f"drop {error.cause}"
    sound = []
    for key, spec in family.weights.items():
        if problem := _spec_problem(spec, family):
            yield f"weights.{key} {problem}"
        else:
            sound.append(spec)
    names = Counter((s.mlx_name, s.layers, s.only_if, s.unless) for s in sound)
    yield from (f"two weights are both {name[0]} in mlx-lm" for name, n in names.items() if n > 1)


def _spec_problem(spec: WeightSpec, family: Family) -> str | None:
    if not spec.names + spec.fused:
        return "has neither names nor fused"
    if len("*".join(spec.shape)) > LONGEST_SHAPE:
        return f"has a shape of over {LONGEST_SHAPE} characters"
    if not abs(spec.add) <= _LARGEST_ADD:
        return f"has add = {spec.add}, which must be a number within {_LARGEST_ADD:,} of 0"
    layer = ["layer"] * spec.per_layer
    if spec.per_expert and not (family.experts and spec.mlx and layer):
        return "is an expert's, so it needs {layer}, mlx (its stacked name), and the key experts"
    own = layer + ["expert"] * spec.per_expert
    expected = dict.fromkeys(spec.names, own) | dict.fromkeys(
        (*spec.fused, *spec.half_of, spec.mlx_name, spec.jang or spec.mlx_name), layer
    )
    expected |= {spec.mlx_module: layer} if spec.mlx_module else {}
    for name, fields in expected.items():
        if _fields(name) != fields:
            wanted = " then ".join(f"{{{field}}}" for field in fields) or "nothing"
            return f"has the name {name}, which must hold {wanted} in braces"
    if (spec.fused or spec.half_of) and not spec.shape:
        return "is fused, so it needs a shape"
    if (spec.half is not None and not spec.fused) or (spec.interleaved and spec.half is None):
        return "has half without fused, or interleaved without half"
    if spec.transposed and (len(spec.shape) != 2 or not {*spec.transposed} <= {*spec.fused}):
        return "has transposed names that are not among its fused ones, or is not a matrix"
    return None


def _fields(name: str) -> list[str] | None:
    try:
        found = [field for field in string.Formatter().parse(name) if field[1] is not None]
    except ValueError:
        return None
    return None if any(field[2] or field[3] for field in found) else [str(f[1]) for f in found]
