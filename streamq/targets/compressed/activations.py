"""Static scales of activations: which tensors can have one, and what the peaks make it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from streamq.codecs.codec import Codec
from streamq.codecs.compressed import COMPRESSED_CODECS
from streamq.codecs.compressed.static_fp8 import LARGEST_E4M3, fp8_scale
from streamq.errors import InputError
from streamq.models.peak_names import cache_peak_names, input_peak_name
from streamq.models.roles import EXPERT
from streamq.models.weights import TargetTensor
from streamq.targets.compressed.kv_cache import key_projections
from streamq.targets.compressed.modules import ModuleModel
from streamq.targets.target import Decision

_FusedGroup = Callable[[TargetTensor], str]

_WITHOUT_INPUT_SCALE = {"ct-nvfp4-a4": "ct-nvfp4", "ct-fp8-tensor-a8": "ct-fp8-channel-a8"}
NOT_RUN = "calibration does not run it, so it can have no scale for its inputs"
_LARGEST_PEAK = float(np.finfo(np.float32).max)
_LEAST_PEAK = 2.0**-24  # Kernels invert scales and multiply them, which must not overflow.


def with_measurable_inputs(
    model: ModuleModel, decisions: Sequence[Decision], fused_group: _FusedGroup
) -> list[Decision]:
    """Prediction layers, towers and the head get the nearest codec that needs no measuring."""
    settled = list(decisions)
    for group in _groups(decisions, fused_group):
        if model.run_weights.isdisjoint(_peak_names(decisions, group)):
            for index in group:
                tensor, codec = decisions[index].tensor, _without_scale(decisions[index].codec)
                settled[index] = Decision(tensor, codec, NOT_RUN, is_fallback=True)
    return settled


def input_scales(
    model: ModuleModel,
    decisions: Sequence[Decision],
    fused_group: _FusedGroup,
    found: Mapping[str, float],
) -> dict[str, float]:
    scales: dict[str, float] = {}
    for group in _groups(decisions, fused_group):
        first = decisions[group[0]]
        what = f"the inputs of {first.tensor.name}"
        cure = f"With --rule, give it {_without_scale(first.codec).name}"
        peak = _peak(model, found, _peak_names(decisions, group), what, cure)
        if first.tensor.name.endswith(".kv_b_proj.weight"):
            peak = _with_exact_one(peak)
        # Inputs are scaled to the same codes as the weights, and so by the same rule.
        scale = first.codec.global_scale(peak, first.dtype)
        scales |= {decisions[index].tensor.name: scale for index in group}
    return scales


def cache_scales(model: ModuleModel, found: Mapping[str, float]) -> dict[str, tuple[float, float]]:
    scales = {}
    for tensor in key_projections(model):
        what = f"the keys and values beside {tensor.name}"
        keys, values = (
            fp8_scale(_peak(model, found, [name], what, "Leave out --kv-cache"), tensor.dtype)
            for name in cache_peak_names(tensor.weights[0])
        )
        scales[tensor.name] = keys, values
    return scales


def _groups(decisions: Sequence[Decision], fused_group: _FusedGroup) -> Iterable[list[int]]:
    """The tensors that share a scale: those that the runtime joins, in all of a layer's experts.

    Most of vLLM's kernels give every expert the layer's widest range anyway. It also serves an
    expert that got few tokens or none, whose own peak would clip those that come later.
    """
    groups: dict[str, list[int]] = defaultdict(list)
    for index, decision in enumerate(decisions):
        if decision.codec.has_input_scale:
            name = fused_group(decision.tensor)
            if expert := EXPERT.fullmatch(decision.tensor.name):
                name = f"{expert[1]}.*.{name.rpartition('.')[2]}"
            groups[name].append(index)
    return groups.values()


def _with_exact_one(peak: float) -> float:
    """The next range in which 1 has a code. vLLM reads this matrix by multiplying an identity."""
    return math.ldexp(LARGEST_E4M3, math.ceil(math.log2(max(peak, 1.0) / LARGEST_E4M3)))


def _peak_names(decisions: Sequence[Decision], group: list[int]) -> set[str]:
    return {input_peak_name(decisions[index].tensor.weights[0]) for index in group}


def _without_scale(codec: Codec) -> Codec:
    return COMPRESSED_CODECS[_WITHOUT_INPUT_SCALE[codec.name]]


def _peak(
    model: ModuleModel, found: Mapping[str, float], names: Iterable[str], what: str, cure: str
) -> float:
    place = model.checkpoint.source.locate()
    if not (peaks := [found[name] for name in names if name in found]):
        raise InputError(
            f"{place}: running the model did not show {what}, so they have no scale. {cure}, and "
            "add --restart."
        )
    if not all(peak <= _LARGEST_PEAK for peak in peaks):
        raise InputError(
            f"{place}: {what} are not finite on this text, so they have no scale. Check the "
            "checkpoint with `streamq eval`."
        )
    return max(peaks) if max(peaks) >= _LEAST_PEAK else 0.0
