"""streamq's own recipes: a TOML file, and the --rule option. See docs/reference/recipes.md."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from streamq.models.roles import Role
from streamq.recipes.codec_names import codec_named
from streamq.recipes.limits import check_rule_count, checked
from streamq.recipes.patterns import parse_numbers
from streamq.recipes.recipe import BadRecipeError, Recipe, Rule

VERSION = 1
DIALECT = "TOML"
COMMAND_LINE = "--rule"
_LINE = 100


class _RuleTable(msgspec.Struct, forbid_unknown_fields=True):
    codec: str | int
    role: str | list[str] | None = None
    name: str | list[str] | None = None
    tensor: str | list[str] | None = None
    layers: str | int | None = None


class _RecipeFile(msgspec.Struct, forbid_unknown_fields=True):
    version: int = VERSION
    to: str | None = None
    default: str | int | None = None
    rule: list[_RuleTable] = []


def read(content: dict[str, Any]) -> Recipe:
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise BadRecipeError(f"it has version {version}, from a newer streamq. Upgrade streamq")
    file = msgspec.convert(content, _RecipeFile)
    if file.default is None and not file.rule:
        raise BadRecipeError("it has neither a default nor a [[rule]]. Add one")
    check_rule_count(len(file.rule))
    rules = []
    for number, rule in enumerate(file.rule, 1):
        try:
            rules.append(_read_rule(rule))
        except BadRecipeError as error:
            raise BadRecipeError(f"rule {number}: {error}") from None
    default = None if file.default is None else codec_named(file.default)
    return Recipe(
        DIALECT, tuple(rules), default=default, target=file.to and file.to.strip().lower()
    )


def read_option(pattern: str, codec: str) -> Recipe:
    pattern = pattern.strip()
    kind, _, role = pattern.partition(":")
    rule = (
        _RuleTable(codec, role=role)
        if role and kind.lower() == "role"
        else _RuleTable(codec, name=pattern)
    )
    return checked(Recipe(COMMAND_LINE, (_read_rule(rule),)))


def _read_rule(rule: _RuleTable) -> Rule:
    roles, patterns, tensors = map(_listed, (rule.role, rule.name, rule.tensor))
    if unknown := [role for role in roles if role.lower() not in tuple(Role)]:
        raise BadRecipeError(f"{unknown[0]!r:.60} is not a role. Use one of {', '.join(Role)}")
    layers = None if rule.layers is None else str(rule.layers).replace(" ", "")
    if layers is not None:
        parse_numbers(layers)
    known = tuple(Role(role.lower()) for role in roles)
    return Rule(codec_named(rule.codec), known, patterns, tensors, layers)


def _listed(value: str | list[str] | None) -> tuple[str, ...]:
    if value is None:
        return ()
    items = tuple(item.strip() for item in ([value] if isinstance(value, str) else value))
    if not items or not all(items):
        raise BadRecipeError("it has an empty role, name or tensor. Fill it in, or remove it")
    return items


def write(recipe: Recipe) -> str:
    return "\n".join(_lines(recipe)) + "\n"


def _lines(recipe: Recipe) -> Iterator[str]:
    yield "# A later rule wins over an earlier one. The default spares routers and norms."
    yield f"version = {VERSION}"
    yield from _assignment("to", recipe.target)
    yield from _assignment("default", recipe.default)
    for rule in recipe.rules:
        yield from ("", "[[rule]]")
        yield from _assignment("role", *rule.roles)
        yield from _assignment("name", *rule.patterns)
        yield from _assignment("tensor", *rule.tensors)
        yield from _assignment("layers", rule.layers)
        yield from _assignment("codec", rule.codec)


def _assignment(key: str, *values: str | None) -> Iterator[str]:
    quoted = [_quoted(value) for value in values if value is not None]
    if len(quoted) == 1:
        yield f"{key} = {quoted[0]}"
    elif len(line := f"{key} = [{', '.join(quoted)}]") > _LINE:
        yield from (f"{key} = [", *(f"  {each}," for each in quoted), "]")
    elif quoted:
        yield line


def _quoted(text: str) -> str:
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped)
