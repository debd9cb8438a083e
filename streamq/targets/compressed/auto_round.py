"""An AutoRound checkpoint in the packing of compressed-tensors: MXFP4 and MXFP8."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs.codec import Codec
from streamq.codecs.compressed import COMPRESSED_CODECS, CompressedCodec
from streamq.codecs.copy import COPY
from streamq.codecs.microscaled import Microscaled
from streamq.errors import InputError
from streamq.families.quirks import quirks
from streamq.models.config import model_type_of
from streamq.models.roles import Role
from streamq.models.weights import Model, TargetTensor
from streamq.recipes.dialects.auto_round import PACKING, TARGET
from streamq.targets.compressed import vllm
from streamq.targets.compressed.module_patterns import (
    ANY_EXPERT,
    Pattern,
    linear_layers,
    patterns_of,
    stack_of,
)
from streamq.targets.compressed.modules import ExpertLoading, ModuleModel
from streamq.targets.compressed.target import ModuleTarget, compressed, of_renamed_layers
from streamq.targets.target import VLLM, Decision, Request

_GROUP_SIZE = 32
RUNTIME = "auto-round 0.16.1"


class AutoRoundTarget(ModuleTarget):
    name = TARGET
    default_sizes = (8, _GROUP_SIZE)
    tested_as = ("auto_round",)

    def expert_loading(self, checkpoint: Checkpoint, runtime: str | None) -> ExpertLoading:
        if runtime == VLLM:
            return vllm.expert_loading(model_type_of(checkpoint))
        outer = (checkpoint.config or {}).get("model_type")
        if outer in quirks().auto_round.fused_experts_only:
            return ExpertLoading(f"{RUNTIME} loads the experts of {outer} only fused")
        # It calls the experts' linear layers gate_proj, up_proj and down_proj, whatever the type.
        is_numbered = model_type_of(checkpoint) in quirks().transformers.numbered_experts
        return ExpertLoading(spelled_out=is_numbered and not _has_own_code(checkpoint))

    def arrange(self, model: Model) -> list[TargetTensor]:
        return [
            replace(tensor, refusal=tensor.refusal or _obstacle(tensor.name))
            for tensor in super().arrange(model)
        ]

    def holds(self, codec: Codec) -> bool:
        return codec == COPY or (isinstance(codec, CompressedCodec) and codec.rounding == "ar")

    def plain_codec(self, bits: int, group_size: int) -> Codec:
        if bits not in (4, 8, 16) or group_size != _GROUP_SIZE:
            raise InputError(
                f"--to {self.name} writes MXFP4 and MXFP8, in groups of {_GROUP_SIZE}. Give --bits "
                "4, 8 or 16, and leave out --group-size."
            )
        return COPY if bits == 16 else COMPRESSED_CODECS[f"ar-mxfp{bits}-a{bits}"]

    def own_codec(self, codec: Codec, tensor: TargetTensor) -> Codec:
        if isinstance(codec, Microscaled):
            return COMPRESSED_CODECS.get(f"ar-{codec.name}-a{codec.bits}", codec)
        return COMPRESSED_CODECS.get(codec.name.replace("ct-", "ar-"), codec)

    def quantization_config(
        self, model: Model, decisions: Sequence[Decision], request: Request
    ) -> dict[str, Any]:
        quantized = (name for name, d in linear_layers(decisions).items() if d.codec != COPY)
        if not (blocks := sorted({stack for name in quantized if (stack := stack_of(name))})):
            raise InputError(
                "auto-round misreads a model in which nothing within the numbered layers is "
                "quantized. Quantize some of them too, or use --to compressed-tensors."
            )
        if isinstance(model, ModuleModel) and model.suits_vllm:
            blocks += _prefixed_blocks(decisions)
        patterns = [*_exceptions(model, decisions), *self.patterns_for_vllm(model, decisions)]
        extra = {(f"^{p.text}" if p.is_regex else p.text): _scheme(p.codec) for p in patterns}
        return {
            "quant_method": self.name,
            "packing_format": PACKING,
            **_scheme(_usual_codec(decisions)),
            "group_size": _GROUP_SIZE,
            "sym": True,
            "act_group_size": _GROUP_SIZE,
            "act_sym": True,
            "act_dynamic": True,
            "iters": request.iters,
            **({"enable_quanted_input": request.quantized_inputs} if request.iters else {}),
            "block_name_to_quantize": blocks,
            "extra_config": extra,
        }

    def further_patterns(self, model: ModuleModel, decisions: Sequence[Decision]) -> list[Pattern]:
        """vLLM asks this format for a layer's experts by the name of their block."""
        blocks = [
            pattern._replace(
                text=pattern.text.removesuffix(ANY_EXPERT + "$") + rf"({ANY_EXPERT})?$"
            )
            for pattern in _exceptions(model, decisions)
            if pattern.is_for_experts
        ]
        return [*vllm.further_patterns(model, decisions, _usual_codec(decisions)), *blocks]

    def adapts_to_vllm(self, model: Model, decisions: Sequence[Decision]) -> bool:
        return bool(_prefixed_blocks(decisions)) or super().adapts_to_vllm(model, decisions)

    def loading_faults(self, model: ModuleModel, decisions: Sequence[Decision]) -> Iterator[str]:
        model_type = model_type_of(model.checkpoint)
        transformers, own = quirks().transformers, quirks().auto_round
        codecs = dict.fromkeys(d.codec for d in decisions if isinstance(d.codec, CompressedCodec))
        for codec in codecs:
            if codec.activation_bits != codec.bits:
                yield (
                    f"{RUNTIME} has no backend for {codec.name}: it needs activations as wide as "
                    "the weights, as in MXFP4 and MXFP8."
                )
        if not codecs:
            return
        unfuses = transformers.merges_experts(model_type) or model_type in own.unfused_experts
        if model.has_cut_experts and not unfuses:
            yield (
                f"The fused experts are written one by one, and {RUNTIME} is not known to load "
                f"{model_type} that way. Check that loading reports no missing keys."
            )
        if model_type in transformers.numbered_experts and _has_own_code(model.checkpoint):
            yield (
                f"Load this with trust_remote_code=True: in transformers' own {model_type}, "
                f"{RUNTIME} does not find experts named w1, w2 and w3, and leaves them random."
            )
        if model_type in transformers.split_layers:
            yield (
                f"{RUNTIME} does not split the linear layers of {model_type} as transformers "
                "needs, and leaves them random."
            )
        if _misses_blocks(model) and any(
            d.tensor.role is Role.TOWER and d.codec.quantizes for d in decisions
        ):
            yield (
                f"{RUNTIME} can miss the layers of a tower that transformers renames, and then "
                "computes wrong values with only a logged report. Leave the towers unquantized."
            )
        if model_type in own.unknown_linear_layers:
            yield (
                f"{RUNTIME} does not take {model_type}'s linear layers for such, and computes "
                "wrong values with only a logged report."
            )
        replaceable = [decision for decision in decisions if not _obstacle(decision.tensor.name)]
        yield from of_renamed_layers(model_type, replaceable)

    def notes(self, decisions: Sequence[Decision], request: Request) -> list[str]:
        return [] if request.iters else ["iters: 0. No AutoRound tuning ran; --text FILE tunes."]


def _usual_codec(decisions: Sequence[Decision]) -> Codec:
    codecs = Counter(d.codec for d in linear_layers(decisions).values() if d.codec != COPY)
    return codecs.most_common(1)[0][0]


def _exceptions(model: Model, decisions: Sequence[Decision]) -> list[Pattern]:
    """To what the top level of the config says."""
    usual, lists_all = _usual_codec(decisions), _misses_blocks(model)  # They hold under any prefix.
    return [p for p in patterns_of(decisions) if lists_all or p.codec != usual or not p.is_regex]


def _prefixed_blocks(decisions: Sequence[Decision]) -> list[str]:
    """A runtime puts a bare list of layers into its `model`."""
    is_bare = any(d.codec != COPY and d.tensor.name.startswith("layers.") for d in decisions)
    return ["model.layers"] * is_bare


def _scheme(codec: Codec) -> dict[str, Any]:
    """Both widths are always given: the loader also replaces a layer for its act_bits alone."""
    own = None if codec == COPY else compressed(codec)
    inputs = own.activation_bits if own else None
    return {
        "bits": own.bits if own else 16,
        "data_type": "mx_fp" if own else "float",
        "act_bits": inputs or 16,
        "act_data_type": "mx_fp" if inputs else "float",
    }


def _obstacle(name: str) -> str | None:
    """It replaces only plain Linear modules, and would take a subclass's codes for weights."""
    if name.endswith(tuple(quirks().auto_round.grouped_layers)):
        return f"{RUNTIME} has no quantized form of a grouped linear layer"
    return None


def _misses_blocks(model: Model) -> bool:
    """Whether it would find no layer by block_name_to_quantize, and load codes as weights."""
    stacks = (stack_of(weight.stored.name) for weight in model.weights)
    wrapper = str((model.checkpoint.config or {}).get("model_type"))
    return (
        wrapper in quirks().auto_round.moved_wrappers
        and "model.language_model.layers" not in stacks
    )


def _has_own_code(checkpoint: Checkpoint) -> bool:
    return "auto_map" in (checkpoint.config or {})
