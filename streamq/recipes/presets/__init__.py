"""Recipes that have a name, and are computed for each model."""

from collections.abc import Sequence

from streamq.errors import InputError
from streamq.models.weights import Model, TargetTensor
from streamq.recipes.presets import compressed, jang_profiles, llama_cpp, mlx_mixed
from streamq.recipes.recipe import Choice, Preset, Recipe

_MODULES = {
    name: module
    for module in (mlx_mixed, jang_profiles, llama_cpp, compressed)
    for name in module.DESCRIPTIONS
}
PRESETS: dict[str, str] = {name: module.DESCRIPTIONS[name] for name, module in _MODULES.items()}


def preset_named(spelling: str) -> Recipe | None:
    spelling = llama_cpp.ALIASES.get(spelling.strip().upper(), spelling)
    name = next((name for name in PRESETS if name.lower() == spelling.strip().lower()), None)
    return Recipe(name, preset=Preset(name), target=_MODULES[name].TARGET) if name else None


def preset_choices(preset: Preset, model: Model, tensors: Sequence[TargetTensor]) -> list[Choice]:
    """One for each tensor."""
    if preset.name not in _MODULES:
        raise InputError(f"The preset {preset.name} is from a newer streamq. Upgrade streamq.")
    if model.config is None and _MODULES[preset.name] in (mlx_mixed, jang_profiles):
        raise InputError(
            f"{preset.name} needs to know a model's layers, and this target takes its tensors as "
            "they come. Use --to mlx, or give the codecs with --rule."
        )
    choices: list[Choice] = _MODULES[preset.name].choose(preset, model, tensors)
    return choices
