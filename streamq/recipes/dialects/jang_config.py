"""jang_config.json: its tensor manifest, over its profile for whatever the manifest lacks."""

from typing import Any

import msgspec

from streamq.codecs.copy import COPY
from streamq.families.quirks import quirks
from streamq.models.family import ModelConfig
from streamq.recipes.codec_names import codec_of
from streamq.recipes.patterns import rules_from
from streamq.recipes.presets import jang_profiles
from streamq.recipes.recipe import BadRecipeError, Preset, Recipe

DIALECT = "JANG"
CARRIED = ("capabilities", "chat", "mtp", "reasoning", "tools")
_COMPUTED = (
    "architecture",
    "bundle_has_mtp",
    "format",
    "format_version",
    "mtp_layers",
    "quantization",
    "runtime",
    "source_model",
)
_NOT_IMPLEMENTED = ("hadamard_rotation", "expert_prune_", "split_", "awq")
_WIDTH_OVERRIDES = "n2_"  # They only change widths, which a tensor manifest states.


class _TensorSettings(msgspec.Struct):
    bits: int
    group_size: int | None = None
    mode: str = "affine"


class _Quantization(msgspec.Struct):
    profile: str | None = None
    block_size: int | None = None
    quantization_method: str | None = None
    quantization_scheme: str = "asymmetric"
    mlp_asymmetry_floor: bool = True
    tensor_quantization_manifest: dict[str, _TensorSettings] | None = None


class _JangConfig(msgspec.Struct):
    quantization: _Quantization
    format: str = "jang"
    weight_format: str = "affine"


def recognizes(content: dict[str, Any]) -> bool:
    block = content.get("quantization")
    has_profile = isinstance(block, dict) and "profile" in block
    return has_profile or str(content.get("format")).lower().startswith("jang")


def read(content: dict[str, Any]) -> Recipe:
    config = msgspec.convert(content, _JangConfig)
    block, entries = config.quantization, config.quantization.tensor_quantization_manifest or {}
    _refuse_options(config, content["quantization"], has_entries=bool(entries))
    profile = (block.profile or "").upper()
    if profile not in jang_profiles.DESCRIPTIONS and not entries:
        raise BadRecipeError(
            f"it has no tensor manifest, and its profile {block.profile!r:.40} is not one that "
            "`streamq recipe --list` shows. Choose one of those"
        )
    codec_of("affine", 4, block.block_size)
    preset = Preset(profile, block.block_size, block.mlp_asymmetry_floor)
    left = ", ".join(sorted(content.keys() - {*CARRIED, *_COMPUTED}))
    return Recipe(
        DIALECT,
        rules_from(
            entries.items(), lambda e: codec_of(e.mode, e.bits, e.group_size or block.block_size)
        ),
        preset=preset if profile in jang_profiles.DESCRIPTIONS else None,
        default=None if profile in jang_profiles.DESCRIPTIONS else COPY.name,
        target="jang",
        methods=(block.quantization_method.lower(),) if block.quantization_method else (),
        notes=(f"These parts of the JANG config do not carry over: {left}.",) if left else (),
        sections=runtime_sections(content),
    )


def runtime_sections(content: dict[str, Any]) -> dict[str, Any]:
    return {key: content[key] for key in CARRIED if isinstance(content.get(key), dict)}


def other_family(recipe: Recipe, config: ModelConfig) -> str | None:
    """The family that the recipe's sections describe, if that is not the model's."""
    capabilities = recipe.sections.get("capabilities")
    stated = capabilities.get("family") if isinstance(capabilities, dict) else None
    own = {config.family.name, *config.family.model_types, str(config.values.get("model_type"))}
    own |= {quirks().jang.family_names.get(name, name) for name in own}
    return None if not stated or str(stated) in own else str(stated)


def _refuse_options(config: _JangConfig, block: dict[str, Any], has_entries: bool) -> None:
    prefixes = _NOT_IMPLEMENTED if has_entries else (*_NOT_IMPLEMENTED, _WIDTH_OVERRIDES)
    options = [key for key, value in block.items() if value and key.startswith(prefixes)]
    for key, value, known in (
        ("format", config.format, "jang"),
        ("weight_format", config.weight_format, "affine"),
        ("quantization_scheme", config.quantization.quantization_scheme, "asymmetric"),
    ):
        if value.lower() != known:
            options.append(f"{key} {value:.40}")
    if options:
        raise BadRecipeError(
            f"it sets {' and '.join(options)}, which streamq does not implement. "
            "Remove that from a copy of the file to convert without it"
        )
