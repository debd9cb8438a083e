"""mlx-lm's mixed presets: more bits for the head, and for V and down in some layers."""

from collections.abc import Sequence

from streamq import defaults
from streamq.codecs.affine import Affine
from streamq.models.roles import Role
from streamq.models.weights import Model, TargetTensor
from streamq.recipes.recipe import Choice, Preset

TARGET = "mlx"
_WIDTHS = {f"mixed_{low}_{high}": (low, high) for low, high in ((2, 6), (3, 4), (3, 6), (4, 6))}
DESCRIPTIONS = {
    name: f"mlx-lm: {low} bits, routers too; {high} for the head, and for V and down in some layers"
    for name, (low, high) in _WIDTHS.items()
}
# mlx-lm goes by its own names, so a down projection that it calls fc2 does not count.
_SENSITIVE = ("v_proj", "v_a_proj", "v_b_proj", "down_proj")


def choose(preset: Preset, model: Model, tensors: Sequence[TargetTensor]) -> list[Choice]:
    config = model.config
    assert config
    low, high = (
        Affine(bits, preset.group_size or defaults.GROUP_SIZE) for bits in _WIDTHS[preset.name]
    )
    first, last = config.layers // 8, 7 * config.layers // 8

    def gets_more(tensor: TargetTensor) -> bool:
        layer = tensor.weights[0].layer or 0
        chosen = not first <= layer < last or (layer - first) % 3 == 2
        sensitive = any(word in tensor.name for word in _SENSITIVE)
        return tensor.role is Role.HEAD or (chosen and sensitive)

    more, less = (
        Choice(high, f"{preset.name}: the high width"),
        Choice(low, f"{preset.name}: the low width"),
    )
    return [more if gets_more(tensor) else less for tensor in tensors]
