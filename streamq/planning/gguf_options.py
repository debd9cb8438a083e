"""What llama-quantize's options, and a GGUF target, add to the recipes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from streamq import defaults
from streamq.containers.locations import Location
from streamq.errors import InputError
from streamq.recipes.dialects import tensor_types
from streamq.recipes.presets import llama_cpp
from streamq.recipes.reading import explained, read_pasted
from streamq.recipes.recipe import Preset, Recipe

_UNDER_TENSOR_TYPES = "Q8_0"


@dataclass(frozen=True)
class GgufOptions:
    tensor_type: Sequence[str] = ()
    tensor_type_file: Sequence[Location] = ()
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    pure: bool = False
    pre_tokenizer: str | None = None

    def given(self) -> list[str]:
        return [f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value]

    def recipes(self) -> list[Recipe]:
        """The weakest first. Of these options, as within a file, the first match wins."""
        recipes = []
        for path in reversed(self.tensor_type_file):
            with explained(os.fspath(path)):
                recipes.append(tensor_types.read(tensor_types.entries_of(read_pasted(path))))
        if self.tensor_type:
            with explained("--tensor-type"):
                recipes.append(tensor_types.read(self.tensor_type))
        if self.output_tensor_type or self.token_embedding_type:
            with explained("--output-tensor-type or --token-embedding-type"):
                recipes.append(
                    tensor_types.type_options(self.output_tensor_type, self.token_embedding_type)
                )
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
