"""A compressed-tensors checkpoint, with a config that follows from what was written."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs.affine import Affine
from streamq.codecs.codec import Codec
from streamq.codecs.compressed import COMPRESSED_CODECS, CompressedCodec
from streamq.codecs.copy import COPY
from streamq.codecs.microscaled import Microscaled
from streamq.errors import InputError
from streamq.models.modules import ExpertLoading, ModuleModel
from streamq.models.weights import Model
from streamq.recipes import schemes
from streamq.recipes.dialects.compressed_config import EVERY_LINEAR, REGEX, TARGET
from streamq.targets.compressed import transformers_limits
from streamq.targets.compressed.module_patterns import Pattern, patterns_of
from streamq.targets.compressed.target import ModuleTarget, compressed
from streamq.targets.target import Decision, Request, TargetTensor


class CompressedTensorsTarget(ModuleTarget):
    name = TARGET
    default_sizes = (4, 128)

    def expert_loading(self, checkpoint: Checkpoint) -> ExpertLoading:
        return transformers_limits.expert_loading(checkpoint)

    def holds(self, codec: Codec) -> bool:
        return codec == COPY or (isinstance(codec, CompressedCodec) and codec.rounding == "ct")

    def plain_codec(self, bits: int, group_size: int) -> Codec:
        if bits not in (4, 8, 16):
            raise InputError(f"--to {self.name} has no --bits {bits}. Give 4, 8 or 16.")
        return COPY if bits == 16 else COMPRESSED_CODECS[f"ct-int{bits}-g{group_size}"]

    def kept_codec(self, codec: Codec) -> Codec:
        # Repacking is to lose nothing, so it does not begin to quantize activations.
        return COMPRESSED_CODECS.get(f"ct-{codec.name}", codec)

    def own_codec(self, codec: Codec, tensor: TargetTensor) -> Codec:
        name = codec.name
        if isinstance(codec, Microscaled):
            name = schemes.SCHEMES.get(name.upper(), f"ct-{name}")
        elif isinstance(codec, Affine):
            name = f"ct-int{codec.bits}-g{codec.block}"
        elif isinstance(codec, CompressedCodec):
            name = name.replace("ar-", "ct-")
        return COMPRESSED_CODECS.get(name, codec)

    def fallbacks(self, codec: Codec) -> tuple[Codec, ...]:
        if isinstance(codec, CompressedCodec) and codec.kind == "fp8-block":
            return (COMPRESSED_CODECS[codec.name.replace("block", "channel")],)
        return codec.smaller_blocks()

    def quantization_config(
        self, model: Model, decisions: Sequence[Decision], request: Request
    ) -> dict[str, Any]:
        patterns = patterns_of(decisions)
        groups = [_group(compressed(c), own) for c, own in _targets(decisions, patterns).items()]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": [_target(pattern) for pattern in patterns if pattern.codec == COPY],
        }

    def misreadings(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        assert isinstance(model, ModuleModel)
        groups = _targets(decisions, patterns_of(decisions))
        named = (codec for codec, own in groups.items() if any("experts" in t for t in own))
        for_experts = next(named, next(iter(groups), None))
        return list(transformers_limits.misreadings(model, decisions, for_experts))

    def notes(self, decisions: Sequence[Decision], request: Request) -> list[str]:
        return list(transformers_limits.notes(decisions))


def _targets(decisions: Sequence[Decision], patterns: list[Pattern]) -> dict[Codec, list[str]]:
    """The commonest codec of the dense layers has the target Linear.

    transformers decodes experts by the first group with "experts" in a pattern, and else by the
    first with a plain target. So the experts' group comes first.
    """
    quantized = [decision for decision in decisions if decision.codec != COPY]
    counts = Counter(decision.codec for decision in quantized)
    dense = Counter(d.codec for d in quantized if d.tensor.weights[0].expert is None)
    usual = [codec for codec, _ in (dense or counts).most_common(1)]
    of_experts = [p.codec for p in patterns if p.is_for_experts and p.codec != COPY]
    targets = {}
    for codec in dict.fromkeys([*of_experts, *usual, *counts]):
        own = [pattern for pattern in patterns if pattern.codec == codec]
        if codec in usual:
            own = [pattern for pattern in own if pattern.is_for_experts and len(counts) > 1]
        targets[codec] = [EVERY_LINEAR] * (codec in usual) + list(map(_target, own))
    return targets


def _target(pattern: Pattern) -> str:
    return REGEX * pattern.is_regex + pattern.text


def _group(codec: CompressedCodec, targets: list[str]) -> dict[str, Any]:
    return {
        "targets": targets,
        "format": schemes.format_of(codec),
        "weights": schemes.weight_arguments(codec),
        "input_activations": schemes.input_arguments(codec),
        "output_activations": None,
    }
