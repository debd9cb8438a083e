"""The options that a user gave, and the settings that they and the files they name come to."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from streamq import defaults
from streamq.codecs import CODECS
from streamq.codecs.affine import Affine
from streamq.containers.gguf_output import is_gguf_name
from streamq.containers.locations import Location
from streamq.errors import InputError
from streamq.families.user_family import parse_family
from streamq.planning import updates
from streamq.planning.settings import AUTO, RTN, WITH_TOWER, Settings
from streamq.recipes.dialects import tensor_types
from streamq.recipes.presets import llama_cpp
from streamq.recipes.reading import StoredRun, explained, read_pasted, read_recipe, read_rule
from streamq.recipes.recipe import BUDGET, BadRecipeError, Preset, Recipe
from streamq.recipes.schemes import regrouped
from streamq.sizes import parse_size
from streamq.targets import TARGETS
from streamq.targets.gguf.overrides import checked

_Item = TypeVar("_Item", bound=Location)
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
_UNDER_TENSOR_TYPES = "Q8_0"
_GGUF_ONLY = (
    "tensor_type",
    "tensor_type_file",
    "output_tensor_type",
    "token_embedding_type",
    "pure",
    "pre_tokenizer",
    "override_kv",
)


@dataclass(frozen=True)
class Options:
    """Each is a keyword of `quantize` and `plan`, and a flag; a test holds the four together."""

    source: Location
    output: Location | None = None  # Only its name counts here, which may imply the target.
    to: str | None = None
    runtime: str | None = None
    text_only: bool = False
    bits: int | None = None
    group_size: int | None = None
    size: int | str | None = None
    bpw: float | str | None = None
    method: str | None = None
    shard_size: int | str | None = None
    recipe: Location | Sequence[Location] = ()
    rule: str | Sequence[str] = ()
    family: Location | None = None
    emit: str | Sequence[str] = ()
    imatrix: Location | None = None
    text: Location | Sequence[Location] | None = None
    iters: int | None = None
    tokens: int | None = None
    tensor_type: str | Sequence[str] = ()
    tensor_type_file: Location | Sequence[Location] = ()
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    pure: bool = False
    pre_tokenizer: str | None = None
    override_kv: str | Sequence[str] = ()
    kv_cache: str | None = None
    replace_non_finite: bool = False
    revision: str | None = None
    strict: bool = False

    @property
    def budget(self) -> str | None:
        """The flag that gives one."""
        if self.size is not None:
            return "--size"
        return None if self.bpw is None else "--bpw"


def _several(value: _Item | Sequence[_Item] | None) -> Sequence[_Item]:
    if isinstance(value, str | os.PathLike):
        return [value]
    return value or ()


def settings_from(given: Options, imatrix: str | None = None) -> tuple[Settings, list[str]]:
    """With warnings. An option wins over what a recipe or an earlier run's manifest says.

    `imatrix` is the checksum of its values. The method and a budget add theirs later.
    """
    bits, group_size, budget = given.bits, given.group_size, given.budget
    warnings: list[str] = []
    base, recipes = _read_recipes(_several(given.recipe), warnings)
    recipes += _gguf_recipes(given)
    rules = list(map(read_rule, _several(given.rule)))
    to, of_target = _target(given, base, recipes, rules)
    warnings += of_target
    is_repeated = base is not _DEFAULTS and base.to == to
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
            recipes = _with_gguf_preset(recipes, bits, bool(given.pure), imatrix is not None)
        shard_size = shard_size or (base.shard_size if base.to == to else 0)
    elif flags := _gguf_flags(given):
        raise InputError(f"{flags[0]} is for --to gguf, not {to}. Leave out one of the two.")
    else:
        shard_size = shard_size or base.shard_size or _DEFAULTS.shard_size
    if given.text_only and to not in ("gguf", "jang", "mlx"):
        raise InputError(f"--to {to} keeps every tensor, so it takes no --text-only. Leave it out.")
    keeps_tower = not given.text_only and (not is_repeated or WITH_TOWER in base.updates)
    runtime = base.runtime if given.runtime is None and base.to == to else given.runtime
    settings = Settings(
        to=to,
        bits=base.bits if bits is None else bits,
        group_size=base.group_size if group_size is None or budget else group_size,
        method=base.method if given.method is None else given.method,
        shard_size=shard_size,
        repack=base.repack and bits is None and (group_size is None or bool(budget)),
        recipes=tuple(recipes),
        family=base.family if given.family is None else read_family(given.family),
        emit=tuple(sorted({*base.emit, *_several(given.emit)})),
        imatrix=imatrix,
        pre_tokenizer=given.pre_tokenizer or base.pre_tokenizer,
        tuning=base.tuning,
        calibration=base.calibration,
        kv_cache=(base.kv_cache if base.to == to else None)
        if given.kv_cache is None
        else given.kv_cache,
        runtime=runtime,
        replace_non_finite=bool(given.replace_non_finite) or base.replace_non_finite,
        updates=updates.offered(to, imatrix, base, keeps_tower, bool(given.budget)),
        overrides=checked([*(base.overrides if is_repeated else ()), *_several(given.override_kv)]),
    )
    return settings, warnings


def _target(
    given: Options, base: Settings, recipes: list[Recipe], rules: list[Recipe]
) -> tuple[str, list[str]]:
    if given.to is not None:
        return given.to, []
    paths = (os.fspath(path or "").rstrip("/") for path in (given.source, given.output))
    if _gguf_flags(given) or any(map(is_gguf_name, paths)):
        return "gguf", []
    # Where nothing speaks against it, --imatrix is llama-quantize's option.
    if given.imatrix is not None and not (
        given.group_size
        or given.emit
        or given.runtime
        or given.text is not None
        or {given.method, base.method} - _LLAMA_CPP
        or any(map(_is_other, [*recipes, *rules]))
    ):
        return "gguf", [] if given.recipe else [_IMPLIED_GGUF]
    serving = (name for name, target in TARGETS.items() if given.runtime in target.runtimes)
    usual = next(serving, base.to) if base is _DEFAULTS else base.to
    return [usual, *(each.target for each in recipes if each.target)][-1], []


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


def _gguf_flags(options: Options) -> list[str]:
    """Those given that no other target takes."""
    return [f"--{name.replace('_', '-')}" for name in _GGUF_ONLY if getattr(options, name)]


def _gguf_recipes(options: Options) -> list[Recipe]:
    """The weakest first. Of these options, as within a file, the first match wins."""
    recipes = []
    for path in reversed(_several(options.tensor_type_file)):
        with explained(os.fspath(path)):
            recipes.append(tensor_types.read(tensor_types.entries_of(read_pasted(path))))
    if entries := _several(options.tensor_type):
        with explained("--tensor-type"):
            recipes.append(tensor_types.read(entries))
    head, embedding = options.output_tensor_type, options.token_embedding_type
    if head or embedding:
        with explained("--output-tensor-type or --token-embedding-type"):
            recipes.append(tensor_types.type_options(head, embedding))
    return recipes


def _with_gguf_preset(
    recipes: list[Recipe], bits: int | None, pure: bool, has_importance: bool
) -> list[Recipe]:
    """GGUF has no codec of plain --bits, so a preset lies under whatever has no default."""
    if not any(recipe.preset or recipe.default for recipe in recipes):
        has_types = any(recipe.dialect == tensor_types.DIALECT for recipe in recipes)
        usual = _UNDER_TENSOR_TYPES if has_types else llama_cpp.FOR_BITS[defaults.BITS]
        if name := usual if bits is None else llama_cpp.FOR_BITS.get(bits):
            recipes = [Recipe(name, preset=Preset(name), target=llama_cpp.TARGET), *recipes]
    if pure and not any(recipe.preset for recipe in recipes):
        raise InputError("--pure changes a preset, and there is none. Leave it out.")
    return [
        replace(
            r, preset=replace(r.preset, pure=pure or r.preset.pure, with_importance=has_importance)
        )
        if r.preset
        else r
        for r in recipes
    ]
