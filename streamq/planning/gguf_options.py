"""What llama-quantize's options, and a GGUF target, add to the recipes."""

import os

from msgspec.structs import replace

from streamq import defaults
from streamq.errors import InputError
from streamq.planning.given_options import Options, several
from streamq.recipes.dialects import tensor_types
from streamq.recipes.presets import llama_cpp
from streamq.recipes.reading import explained, read_pasted
from streamq.recipes.recipe import Preset, Recipe

_UNDER_TENSOR_TYPES = "Q8_0"
_OWN = (
    "tensor_type",
    "tensor_type_file",
    "output_tensor_type",
    "token_embedding_type",
    "pure",
    "pre_tokenizer",
)


def gguf_flags(options: Options) -> list[str]:
    """Those given that no other target takes."""
    return [f"--{name.replace('_', '-')}" for name in _OWN if getattr(options, name)]


def gguf_recipes(options: Options) -> list[Recipe]:
    """The weakest first. Of these options, as within a file, the first match wins."""
    recipes = []
    for path in reversed(several(options.tensor_type_file)):
        with explained(os.fspath(path)):
            recipes.append(tensor_types.read(tensor_types.entries_of(read_pasted(path))))
    if entries := several(options.tensor_type):
        with explained("--tensor-type"):
            recipes.append(tensor_types.read(entries))
    head, embedding = options.output_tensor_type, options.token_embedding_type
    if head or embedding:
        with explained("--output-tensor-type or --token-embedding-type"):
            recipes.append(tensor_types.type_options(head, embedding))
    return recipes


def with_gguf_preset(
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
