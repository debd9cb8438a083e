"""JANG's profiles. Each weight is in one of three tiers, and a profile gives each a width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from streamq.codecs.affine import WIDTHS, Affine
from streamq.codecs.copy import COPY
from streamq.models.roles import Role
from streamq.models.weights import Model, TargetTensor
from streamq.recipes.recipe import Choice, Preset

TARGET = "jang"
_TIERS = _CRITICAL, _IMPORTANT, _COMPRESS = "critical", "important", "compress"
_WIDTHS = {
    "JANG_1L": (8, 8, 2),
    "JANG_2S": (6, 4, 2),
    "JANG_2M": (8, 4, 2),
    "JANG_2L": (8, 6, 2),
    "JANG_3S": (6, 3, 3),
    "JANG_3M": (8, 3, 3),
    "JANG_3L": (8, 4, 3),
    "JANG_4S": (6, 4, 4),
    "JANG_4M": (8, 4, 4),
    "JANG_4L": (8, 6, 4),
    "JANG_6M": (8, 6, 6),
}
_BUDGETS = {f"JANG_{bits}K": bits for bits in range(2, 7)}
DESCRIPTIONS = {
    name: "JANG: {} bits for critical weights, {} for important ones, {} for the rest".format(*bits)
    for name, bits in _WIDTHS.items()
} | {
    name: f"JANG: near {bits} bits on average, with more for critical weights and outer layers"
    for name, bits in _BUDGETS.items()
}

_EXPERTS = (Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_DOWN)
_DENSE = (Role.MLP_GATE, Role.MLP_UP, Role.MLP_DOWN)
_FLOORS_FROM, _LARGE_GROUPS_FROM = 256, 150  # Numbers of experts.


@dataclass
class _Allocation:
    tensor: TargetTensor
    tier: str
    bits: int = 0
    cause: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.tensor.weights[0].shape) * len(self.tensor.weights)

    def raise_by(self, rungs: int, cause: str) -> None:
        self.bits = WIDTHS[min(WIDTHS.index(self.bits) + rungs, len(WIDTHS) - 1)]
        self.cause += cause


def choose(preset: Preset, model: Model, tensors: Sequence[TargetTensor]) -> list[Choice]:
    config = model.config
    assert config
    roles = {tensor.role for tensor in tensors}
    experts = max((len(t.weights) for t in tensors if t.role in _EXPERTS), default=0)
    allocations = [_Allocation(t, _tier(t, bool(experts))) for t in tensors if _is_quantized(t)]
    floors: dict[Role, int] = {}
    if preset.expert_floors and experts >= _FLOORS_FROM:
        floors |= {Role.EXPERT_GATE: 4, Role.EXPERT_DOWN: 3}
    if preset.name in _BUDGETS:
        _spend(allocations, _BUDGETS[preset.name], floors, config.layers)
    else:
        if experts and Role.EXPERT_GATE not in roles:  # A squared ReLU amplifies up's error.
            floors |= {Role.EXPERT_UP: 4, Role.EXPERT_DOWN: 3}
        for each in allocations:
            each.bits = _WIDTHS[preset.name][_TIERS.index(each.tier)]
            if (floor := floors.get(each.tensor.role, 0)) > each.bits:
                each.bits, each.cause = floor, ", raised to the floor for experts"

    latent_fits = (config.values.get("qk_nope_head_dim") or 0) % 128 == 0
    group = preset.group_size or (128 if experts >= _LARGE_GROUPS_FROM and latent_fits else 64)
    chosen = {
        each.tensor.name: Choice(
            Affine(each.bits, 64 if each.tensor.role is Role.ROUTER else group),
            f"{preset.name}: the {each.tier} tier{each.cause}",
        )
        for each in allocations
    }
    passed = Choice(COPY, f"{preset.name} passes it through")
    return [chosen.get(tensor.name, passed) for tensor in tensors]


def _is_quantized(tensor: TargetTensor) -> bool:
    weight = tensor.weights[0]
    return not (
        tensor.refusal or len(weight.shape) < 2 or weight.stored.name.endswith(".gate.weight")
    )


def _tier(tensor: TargetTensor, is_moe: bool) -> str:
    role = tensor.role
    if role in (Role.EMBEDDING, Role.MIXER_IN, Role.MIXER_OUT):
        return _IMPORTANT
    if role is Role.LINEAR:  # Every expert's input passes through a latent projection.
        return _CRITICAL if "latent_proj" in tensor.name else _COMPRESS
    return _COMPRESS if role in _EXPERTS or (role in _DENSE and not is_moe) else _CRITICAL


def _spend(allocations: list[_Allocation], base: int, floors: dict[Role, int], layers: int) -> None:
    """Raises critical weights and outer layers, and pays with the smallest of the third tier."""
    total = sum(each.size for each in allocations)
    critical = sum(each.size for each in allocations if each.tier == _CRITICAL)
    for each in allocations:
        each.bits, layer = base, each.tensor.weights[0].layer
        if each.tier == _CRITICAL:
            each.raise_by(4 if critical < 0.05 * total else 2, "")
        is_outer = layer is not None and not 2 <= layer < layers - 2
        if is_outer and not (base == 2 and each.tensor.role in _EXPERTS):
            each.raise_by(1, ", in an outer layer")
    if base == WIDTHS[0]:
        return
    if floors and base >= 4:
        floors = dict.fromkeys(_EXPERTS, base)
    debt, lower = sum((each.bits - base) * each.size for each in allocations), base - 1
    payers = [
        a for a in allocations if a.tier == _COMPRESS and floors.get(a.tensor.role, 0) <= lower
    ]
    payers.sort(key=lambda a: (math.prod(a.tensor.weights[0].shape), a.tensor.name))
    for each in payers:
        if debt <= 0:
            break
        each.bits, each.cause = lower, ", lowered to meet the average"
        debt -= each.size
