"""Turns the options that a user gave, and the files that they name, into settings."""

import os
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from streamq import defaults
from streamq.codecs import CODECS
from streamq.codecs.affine import Affine
from streamq.containers.gguf_output import is_gguf_name
from streamq.containers.locations import Location
from streamq.errors import InputError
from streamq.families.user_family import parse_family
from streamq.planning.gguf_options import gguf_flags, gguf_recipes, with_gguf_preset
from streamq.planning.given_options import Options, several
from streamq.planning.settings import AUTO, RTN, Settings
from streamq.planning.tuning import with_tuning
from streamq.recipes.reading import StoredRun, explained, read_pasted, read_recipe, read_rule
from streamq.recipes.recipe import BUDGET, BadRecipeError, Recipe
from streamq.recipes.schemes import regrouped
from streamq.sizes import parse_size
from streamq.targets import TARGETS

_IMPLIED_GGUF = "--imatrix with no --to writes GGUF. For another target, give --to, as in --to mlx."
_LATEST_RUN = 1  # The newest manifest version whose settings these are.
_LLAMA_CPP = {None, AUTO, RTN}  # The methods that say nothing against GGUF.
_DEFAULTS = Settings(
    defaults.TARGET,
    defaults.BITS,
    defaults.GROUP_SIZE,
    defaults.METHOD,
    parse_size(defaults.SHARD_SIZE, "--shard-size"),
    repack=True,
)


def settings_from(given: Options, imatrix: str | None = None) -> tuple[Settings, list[str]]:
    """With warnings. An option wins over what a recipe or an earlier run's manifest says.

    `imatrix` is the checksum of its values. A budget's recipe is added later.
    """
    bits, group_size, budget = given.bits, given.group_size, given.budget
    warnings: list[str] = []
    base, recipes = _read_recipes(several(given.recipe), warnings)
    recipes += gguf_recipes(given)
    rules = list(map(read_rule, several(given.rule)))
    to, of_target = _target(given, base, recipes, rules)
    warnings += of_target
    if base is _DEFAULTS and to in TARGETS:
        usual_bits, usual_size = TARGETS[to].default_sizes
        base = replace(base, bits=usual_bits, group_size=usual_size)
    recipes = [*base.recipes, *recipes]
    if budget:
        recipes = _over_budget(recipes, budget, bits, bool(given.pure))
    recipes = _with_sizes(recipes, bits, group_size)
    recipes += rules
    shard_size = 0 if given.shard_size is None else parse_size(given.shard_size, "--shard-size")
    imatrix = imatrix or base.imatrix
    if to == "gguf":
        if group_size is not None:
            raise InputError("GGUF's types fix their own groups. Leave out --group-size.")
        if not budget:
            recipes = with_gguf_preset(recipes, bits, bool(given.pure), imatrix is not None)
        shard_size = shard_size or (base.shard_size if base.to == to else 0)
    elif flags := gguf_flags(given):
        raise InputError(f"{flags[0]} is for --to gguf, not {to}. Leave out one of the two.")
    else:
        shard_size = shard_size or base.shard_size or _DEFAULTS.shard_size
    settings = Settings(
        to=to,
        bits=base.bits if bits is None else bits,
        group_size=base.group_size if group_size is None or budget else group_size,
        method=base.method if given.method is None else given.method,
        shard_size=shard_size,
        repack=base.repack and bits is None and (group_size is None or bool(budget)),
        recipes=tuple(recipes),
        family=base.family if given.family is None else read_family(given.family),
        emit=tuple(sorted({*base.emit, *several(given.emit)})),
        imatrix=imatrix,
        pre_tokenizer=given.pre_tokenizer or base.pre_tokenizer,
        replace_non_finite=bool(given.replace_non_finite) or base.replace_non_finite,
    )
    settings = with_tuning(settings, given, base.tuning)
    settings.check()
    return settings, warnings


def _target(
    given: Options, base: Settings, recipes: list[Recipe], rules: list[Recipe]
) -> tuple[str, list[str]]:
    if given.to is not None:
        return given.to, []
    paths = (os.fspath(path or "").rstrip("/") for path in (given.source, given.output))
    if gguf_flags(given) or any(map(is_gguf_name, paths)):
        return "gguf", []
    # Where nothing speaks against it, --imatrix is llama-quantize's option.
    if given.imatrix is not None and not (
        given.group_size
        or given.emit
        or given.text is not None
        or {given.method, base.method} - _LLAMA_CPP
        or any(map(_is_other, [*recipes, *rules]))
    ):
        return "gguf", [] if given.recipe else [_IMPLIED_GGUF]
    return [base.to, *(each.target for each in recipes if each.target)][-1], []


def _is_other(recipe: Recipe) -> bool:
    """Whether it is for another target than GGUF."""
    if recipe.target or recipe.preset:
        return recipe.target != "gguf"
    codecs = (recipe.default, *(rule.codec for rule in recipe.rules))
    return any(isinstance(CODECS.get(codec or ""), Affine) for codec in codecs)


def _read_recipes(
    locations: Sequence[Location], warnings: list[str]
) -> tuple[Settings, list[Recipe]]:
    base, recipes = _DEFAULTS, []
    for place, location in enumerate(locations):
        found = read_recipe(location, warnings)
        if not isinstance(found, StoredRun):
            recipes.append(found)
            continue
        with explained(os.fspath(location)):
            if place:
                raise BadRecipeError("a streamq manifest stands for a whole run. Give it first")
            if found.version > _LATEST_RUN or found.settings.keys() - Settings.__struct_fields__:
                raise BadRecipeError("it is from a newer streamq. Upgrade streamq")
            base = msgspec.convert(found.settings, Settings)
            base.check()
    return base, recipes


def _over_budget(recipes: list[Recipe], budget: str, bits: int | None, pure: bool) -> list[Recipe]:
    """A budget takes the place of --bits, of a recipe's default, and of an earlier budget."""
    presets = [recipe.preset.name for recipe in recipes if recipe.preset]
    if rivals := presets + ["--bits"] * (bits is not None) + ["--pure"] * pure:
        raise InputError(
            f"{budget} and {rivals[0]} would both give every tensor its width. Leave out one of "
            "the two; --rule fixes single tensors under a budget."
        )
    return [replace(recipe, default=None) for recipe in recipes if recipe.dialect != BUDGET]


def _with_sizes(recipes: list[Recipe], bits: int | None, group_size: int | None) -> list[Recipe]:
    """--bits takes the place of a recipe's default, and --group-size of its group size."""
    changed = []
    for recipe in recipes:
        if recipe.preset and bits is not None:
            raise InputError(
                f"--bits has nothing to decide beside {recipe.preset.name}, which gives every "
                "tensor its width. Leave it out, or change single tensors with --rule."
            )
        if bits is not None:
            recipe = replace(recipe, default=None)
        elif group_size is not None and recipe.preset:
            recipe = replace(recipe, preset=replace(recipe.preset, group_size=group_size))
        elif group_size is not None and recipe.default:
            if sized := regrouped(recipe.default, group_size):
                changed.append(replace(recipe, default=sized))
                continue
            if not isinstance(codec := CODECS[recipe.default], Affine):
                raise InputError(
                    f"--group-size cannot change the {recipe.dialect} recipe's default, which is "
                    f"{codec.name}. Add --bits, or leave it out."
                )
            recipe = replace(recipe, default=Affine(codec.bits, group_size).name)
        changed.append(recipe)
    return changed


def read_family(location: Location) -> str:
    with explained(os.fspath(location)):
        text = read_pasted(location)
    parse_family(text, os.fspath(location))
    return text
