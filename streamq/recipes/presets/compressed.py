"""compressed-tensors' presets: one scheme for the linear layers of the language model."""

from collections.abc import Sequence

from streamq.codecs import CODECS
from streamq.errors import InputError
from streamq.models.weights import Model, TargetTensor
from streamq.recipes.recipe import Choice, Preset
from streamq.recipes.schemes import SCHEMES, regrouped
from streamq.recipes.uniform import SPARED_ON_SERVERS, uniform_choice

TARGET = "compressed-tensors"
DESCRIPTIONS = {
    name: f"compressed-tensors: {text}"
    for name, text in {
        "W4A16": "4-bit integers in groups of 128",
        "W4A16_ASYM": "4-bit integers in groups of 128, with zero points",
        "W8A16": "8-bit integers in groups of 128",
        "W8A8": "8-bit integers with a scale for each row; 8-bit integer activations",
        "FP8": "FP8 with a scale for each matrix; FP8 activations with calibrated scales",
        "FP8_DYNAMIC": "FP8 with a scale for each row; FP8 activations",
        "FP8_BLOCK": "FP8 in blocks of 128 by 128; FP8 activations",
        "MXFP4": "MXFP4 weights and activations; also for --to auto-round",
        "MXFP4A16": "MXFP4 weights",
        "MXFP8": "MXFP8 weights and activations; also for --to auto-round",
        "MXFP8A16": "MXFP8 weights",
        "NVFP4": "NVFP4 weights and activations, with calibrated scales",
        "NVFP4A16": "NVFP4 weights",
    }.items()
}


def choose(preset: Preset, model: Model, tensors: Sequence[TargetTensor]) -> list[Choice]:
    name = SCHEMES[preset.name]
    sized = regrouped(name, preset.group_size) if preset.group_size else name
    if sized is None:
        raise InputError(f"{preset.name} fixes its own groups. Leave out --group-size.")
    reason = f"the preset {preset.name}"
    return [uniform_choice(t.role, CODECS[sized], reason, SPARED_ON_SERVERS) for t in tensors]
