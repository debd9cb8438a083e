"""The `quantization` block of an MLX model's config.json, alone or in the whole config."""

from typing import Any

from streamq.checkpoints.packings.detection import quantization_block
from streamq.codecs.copy import COPY
from streamq.recipes.codec_names import codec_of
from streamq.recipes.patterns import rules_from
from streamq.recipes.recipe import BadRecipeError, Recipe

_PARAMETERS = ("mode", "bits", "group_size")


def recognizes(content: dict[str, Any]) -> bool:
    block = quantization_block(content) or content
    return "quant_method" not in block and any(key in block for key in _PARAMETERS)


def read(content: dict[str, Any]) -> Recipe:
    block = quantization_block(content) or content
    default = _codec({key: block[key] for key in _PARAMETERS if key in block})

    def override(value: object) -> str:
        if isinstance(value, bool):
            return default if value else COPY.name
        if not isinstance(value, dict):
            raise BadRecipeError("an override is an object, true or false. Mend or remove it")
        return _codec(value)

    overrides = [(key, value) for key, value in block.items() if key not in _PARAMETERS]
    return Recipe("MLX", rules_from(overrides, override), default=default)


def _codec(parameters: dict[str, Any]) -> str:
    """As in MLX, what an override omits comes from the mode, not from the block."""
    if unknown := parameters.keys() - _PARAMETERS:
        raise BadRecipeError(f"MLX has no parameter {min(unknown):.60}. Remove it")
    mode, bits = parameters.get("mode") or "affine", parameters.get("bits")
    usual = 4 if str(mode).lower() == "affine" else None
    return codec_of(mode, usual if bits is None else bits, parameters.get("group_size"))
