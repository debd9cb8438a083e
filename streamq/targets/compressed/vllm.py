"""What vLLM needs of a checkpoint beyond what transformers does, and what it cannot load."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any

from streamq.codecs.codec import Codec
from streamq.codecs.compressed import CompressedCodec
from streamq.codecs.copy import COPY
from streamq.families.quirks import quirks
from streamq.models.config import model_type_of, text_model
from streamq.models.roles import EXPERT, Role
from streamq.targets.compressed.module_patterns import (
    ANY_EXPERT,
    Pattern,
    linear_layers,
    split_at_layer,
    with_one_expert,
)
from streamq.targets.compressed.modules import VLLM_VERSION, ExpertLoading, ModuleModel
from streamq.targets.target import Decision

_EXPERT_ROLES = (Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_DOWN)
_ROW_PARALLEL = (Role.ATTENTION_O, Role.MLP_DOWN, Role.SHARED_DOWN, Role.EXPERT_DOWN)
_USUAL_GPUS = 8
_FITS_ONE_GPU = 20 * 10**9  # Weights.


def expert_loading(model_type: str) -> ExpertLoading:
    """Where no other runtime has to load them."""
    own, transformers = quirks().vllm, quirks().transformers
    if model_type in own.fused_experts_only:
        return ExpertLoading(f"{VLLM_VERSION} loads the experts of {model_type} only fused")
    if model_type in transformers.fused_experts_only and model_type not in own.separate_experts:
        return ExpertLoading(
            f"{VLLM_VERSION} is not known to load the experts of {model_type} one by one"
        )
    return ExpertLoading(numbered=model_type in transformers.numbered_experts)


def further_patterns(
    model: ModuleModel, decisions: Sequence[Decision], usual: Codec
) -> list[Pattern]:
    """For the modules that vLLM has under other names than the checkpoint's.

    Where no pattern matches, it assumes `usual`. Each also matches a name in the checkpoint, so
    that the config still serves as a recipe.
    """
    decisions = with_one_expert(decisions)
    patterns = [Pattern(text, True, COPY) for text in model.plain_layers]
    patterns += _of_fused_experts(decisions)
    patterns += dict.fromkeys(_of_renamed_layers(model, decisions, usual))
    for decision in decisions:
        # To vLLM a head is no Linear, and it may have a wrapper's prefix.
        if decision.tensor.role is Role.HEAD and decision.codec.quantizes:
            own = re.escape(decision.tensor.name.removesuffix(".weight").rpartition(".")[2])
            names = "|".join(dict.fromkeys(["lm_head", own]))
            patterns.append(Pattern(rf"(.*\.)?({names})$", True, decision.codec))
    return patterns


def _of_renamed_layers(
    model: ModuleModel, decisions: Sequence[Decision], usual: Codec
) -> Iterator[Pattern]:
    """It finds a joined layer by its parts, but not in a drafter, nor if a part is missing."""
    count = text_model(model.checkpoint.config or {}).get("num_hidden_layers")
    layers, own_names = linear_layers(decisions), quirks().vllm.module_names
    for module, decision in layers.items():
        tensor = decision.tensor
        if decision.codec == usual or tensor.refusal or tensor.role is Role.TOWER:
            continue
        if not (parts := split_at_layer(module)):
            continue
        prefix, stack, number, rest = parts
        # vLLM discards a pattern in which it finds "mtp\.".
        if stack == "mtp" and type(count) is int:
            start = rf"((mtp)\.{number}|layers\.{count + int(number)})"
        elif prefix.endswith("mtp."):
            start = rf"(mtp)\.{re.escape(stack)}\.{number}"
        elif (type(count) is int and int(number) >= count) or _lacks_part(module, layers):
            start = rf"{re.escape(stack)}\.{number}"
        else:
            continue
        parent, dot, last = rest.rpartition(".")
        if EXPERT.fullmatch(module):
            ending = re.escape(parent.rpartition(".")[0]) + f"({ANY_EXPERT})?"
        else:
            names = dict.fromkeys([last, own_names.get(last, last)])
            ending = f"{re.escape(parent + dot)}({'|'.join(map(re.escape, names))})"
        yield Pattern(rf"(.*\.)?{start}\.(mtp_block\.)?{ending}$", True, decision.codec)


def _lacks_part(module: str, layers: Container[str]) -> bool:
    parent, _, last = module.rpartition(".")
    return any(
        1 < sum(f"{parent}.{name}" in layers for name in names) < len(names)
        for names in quirks().vllm.fused_layers
        if last == names[0]
    )


def _of_fused_experts(decisions: Sequence[Decision]) -> Iterator[Pattern]:
    """vLLM looks them up as `experts.0.gate_proj`, however they are stored."""
    fused = [d.tensor for d in decisions if _holds_fused_experts(d)]
    if not fused:
        return
    modules = (t.name.removesuffix(".weight") for t in fused if ".experts." not in t.name)
    others = dict.fromkeys(re.escape(".".join(name.split(".")[-2:])) for name in modules)
    ending = "(" + "|".join([r"experts(\..*)?", *others]) + ")$"
    if not any(d.tensor.weights[0].expert is not None and d.codec.quantizes for d in decisions):
        yield Pattern(rf"(.*\.)?{ending}", True, COPY)
        return
    layers: dict[str, set[int]] = defaultdict(set)
    for tensor in fused:
        if parts := split_at_layer(tensor.name):
            layers[parts[1]].add(int(parts[2]))
    for stack, numbers in layers.items():
        listed = "|".join(map(str, sorted(numbers)))
        yield Pattern(rf"(.*\.)?{re.escape(stack)}\.({listed})\.(.*\.)?{ending}", True, COPY)


def _holds_fused_experts(decision: Decision) -> bool:
    tensor = decision.tensor
    if not tensor.refusal or len(tensor.shape) < 2 or tensor.weights[0].expert is not None:
        return False
    is_named = tensor.role is Role.PARAMETER and re.search(r"\.experts\.\D", tensor.name)
    return tensor.role in _EXPERT_ROLES or bool(is_named)


def config_changes(model: ModuleModel, decisions: Sequence[Decision]) -> dict[str, Any]:
    """Keys by which it would take the experts for the 4-bit floats that the maker published."""
    values = quirks().vllm.without_fp4_experts.get(model_type_of(model.checkpoint), {})
    config = model.checkpoint.config or {}
    changes = {key: value for key, value in values.items() if config.get(key) != value}
    experts = (d.codec for d in decisions if d.tensor.role in _EXPERT_ROLES)
    return {} if not changes or any(map(_is_fp4, experts)) else changes


def _is_fp4(codec: Codec) -> bool:
    return isinstance(codec, CompressedCodec) and codec.kind != "int" and codec.bits == 4


def loading_faults(model: ModuleModel, decisions: Sequence[Decision]) -> Iterator[str]:
    model_type, known = model_type_of(model.checkpoint), quirks().vllm
    quantized = [decision for decision in with_one_expert(decisions) if decision.codec.quantizes]
    if model.has_cut_experts and model_type in known.fused_experts_only:
        yield (
            f"{VLLM_VERSION} does not load the experts of {model_type} one by one, as they are "
            "written here. For an output that it loads, give --runtime vllm."
        )
    if _has_unknown_expert_names(model_type, decisions):
        yield (
            f"{VLLM_VERSION} is not known to load the experts of {model_type} as gate_proj, "
            "up_proj and down_proj, and may leave them random. For an output with its own names, "
            "give --runtime vllm."
        )
    if model_type in known.plain_head and any(d.tensor.role is Role.HEAD for d in quantized):
        yield f"{VLLM_VERSION} does not load a quantized head of {model_type}. Leave it as it is."
    if model.quantizes_cache and _has_unlike_values(decisions):
        yield (
            f"The keys and values of {model_type} differ in width, and {VLLM_VERSION} can refuse "
            "an FP8 cache for that. Leave out --kv-cache if it does."
        )
    yield from _refused_shapes(quantized)


def _has_unknown_expert_names(model_type: str, decisions: Sequence[Decision]) -> bool:
    """Whether those that it calls w1, w2 and w3 were renamed for auto-round."""
    is_numbered = model_type in quirks().transformers.numbered_experts
    if not is_numbered or model_type in quirks().vllm.spelled_out_experts:
        return False
    gates = (d.tensor for d in decisions if d.tensor.role is Role.EXPERT_GATE)
    return any(".gate_proj." in t.name and t.name != t.weights[0].stored.name for t in gates)


def _has_unlike_values(decisions: Sequence[Decision]) -> bool:
    shapes = {d.tensor.name: d.tensor.shape for d in decisions}
    keys = (d.tensor for d in decisions if d.tensor.role is Role.ATTENTION_K)
    return any(shapes.get(k.name.replace(".k_proj.", ".v_proj."), k.shape) != k.shape for k in keys)


def _refused_shapes(quantized: Sequence[Decision]) -> Iterator[str]:
    """One of each kind. Its kernels pad most shapes that do not fill their tiles."""
    found: dict[str, str] = {}
    joined = {name for names in quirks().vllm.fused_layers for name in names[:-1]}
    for decision in quantized:
        codec, name, (rows, columns) = decision.codec, decision.tensor.name, decision.tensor.shape
        assert isinstance(codec, CompressedCodec)
        module = name.removesuffix(".weight").rpartition(".")[2]
        is_expert_input = decision.tensor.role in (Role.EXPERT_GATE, Role.EXPERT_UP)
        if codec.kind == "fp8-block" and (is_expert_input or module in joined):
            size, multiple, axis, other = rows, codec.block, "rows", "FP8_DYNAMIC"
        elif not codec.symmetric:
            size, multiple, axis, other = rows, 32 // codec.bits, "rows", "W4A16"
        elif is_expert_input and _is_fp4(codec):
            size, multiple, axis, other = columns, 64, "columns", "W4A16"
        else:
            continue
        if size % multiple and module not in found:
            found[module] = (
                f"{VLLM_VERSION} cannot run {name} in {codec.name}: it has {size} {axis}, and the "
                f"GPU kernels need a multiple of {multiple}. With --rule, give another codec to it "
                f"and the layers that are joined with it, or use --recipe {other}."
            )
    yield from found.values()


def parallelism_notes(decisions: Sequence[Decision], is_asked_for: bool) -> Iterator[str]:
    """Tensor parallelism cuts some layers' rows, and may not cut a group of weights."""
    if not is_asked_for and sum(math.prod(d.tensor.shape) for d in decisions) < _FITS_ONE_GPU:
        return
    limits = {
        name: math.gcd(decision.tensor.shape[1] // decision.codec.block, _USUAL_GPUS)
        for name, decision in linear_layers(with_one_expert(decisions)).items()
        if decision.codec.quantizes
        and decision.codec.block > 1
        and decision.tensor.role in _ROW_PARALLEL
    }
    name = min(limits, key=limits.__getitem__, default="")
    if limits.get(name, _USUAL_GPUS) < _USUAL_GPUS:
        of_experts = " Or serve it with --enable-expert-parallel." * bool(EXPERT.fullmatch(name))
        yield (
            f"{VLLM_VERSION} refuses a --tensor-parallel-size of {2 * limits[name]} or a multiple "
            f"of that, which would cut the groups of {name}. Smaller groups may allow it."
            f"{of_experts}"
        )
