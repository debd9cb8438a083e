"""Damaged recipes and family files, through to a plan: only our own errors come out."""

import json
import tomllib

import pytest
from support.dialects import FAMILY, JSON_RECIPES, RECIPES
from support.fuzzing import fuzz, mutate_bytes, mutate_json, mutate_value
from support.plans import settings_of
from support.recipes import recipe_file
from support.targets import tiny_model

import streamq
from streamq.families import registry

MARKS = [*"{}[]()*?+|\\.^$=,#'\"-\n", "{0-3}", "{9}", "(?", "re:", "\u201c", "\u200b", "```"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed") / "model"
    return tiny_model(folder, headers_only=True, experts=2)


def as_toml(value, separator=", "):
    if isinstance(value, dict):
        members = separator.join(f"{as_toml(str(k))} = {as_toml(v)}" for k, v in value.items())
        return members if separator == "\n" else f"{{{members}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    if value is None:
        return "1979-05-27"
    return str(value) if isinstance(value, float) else json.dumps(value)


def mutate_marks(data, rng):
    """Characters that mean something to a parser or in a pattern."""
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(data))
        data = data[:at] + rng.choice(MARKS).encode() + data[at + rng.randrange(2) :]
    return data


def mutate_toml(data, rng):
    return as_toml(mutate_value(tomllib.loads(data.decode()), rng), "\n").encode()


def mutator(*structural):
    return lambda data, rng: rng.choice([mutate_bytes, mutate_marks, *structural * 3])(data, rng)


def planner(source, path, option, **options):
    def attempt(data):
        path.write_bytes(data)
        streamq.plan(source, explain="*", **{option: path}, **options)

    return attempt


@pytest.mark.parametrize("dialect", RECIPES)
def test_recipes(dialect, source, tmp_path):
    structural = [mutate_json] * (dialect in JSON_RECIPES) + [mutate_toml] * (dialect == "toml")
    attempt = planner(source, tmp_path / "recipe", "recipe")
    fuzz(dialect, RECIPES[dialect].encode(), mutator(*structural), attempt, 50)


@pytest.mark.parametrize("dialect", ["toml", "jang", "tensor-types", "auto-round"])
def test_the_settings_of_a_manifest(dialect, source, tmp_path):
    note = settings_of(recipe=recipe_file(tmp_path, RECIPES[dialect])).as_note()

    def attempt(data):
        whole = b'{"format": "streamq-manifest", "version": 1, "settings": %s}' % data
        planner(source, tmp_path / "manifest", "recipe")(whole)

    fuzz(f"manifest of {dialect}", note.encode(), mutator(mutate_json), attempt, 25)


@pytest.mark.parametrize(("target", "fused"), [("mlx", False), ("jang", True)])
def test_family_files(target, fused, tmp_path):
    source = tiny_model(tmp_path / "model", headers_only=True, experts=2, fused=fused)
    whole = registry.with_bases(tomllib.loads(FAMILY)) | {"extends": ["qwen3_moe"]}
    del whole["module"]
    experts = {key: spec for key, spec in whole["weights"].items() if key.startswith("expert")}
    usual = {"interleaved": False, "transposed": [], "half_of": {}, "add": 0.0, "raw": False}
    forms = {
        "short": FAMILY,
        "whole": as_toml(whole, "\n"),
        "experts": as_toml(
            {"extends": ["qwen3_moe"], "weights": {k: usual | v for k, v in experts.items()}}, "\n"
        ),
    }
    attempt = planner(source, tmp_path / "family", "family", to=target)
    for name, text in forms.items():
        fuzz(f"{name} family for {target}", text.encode(), mutator(mutate_toml), attempt, 20)
