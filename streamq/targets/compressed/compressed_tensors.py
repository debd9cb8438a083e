"""A compressed-tensors checkpoint, with a config that follows from what was written."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.side_files import MODULES
from streamq.codecs.affine import Affine
from streamq.codecs.codec import Codec
from streamq.codecs.compressed import COMPRESSED_CODECS, CompressedCodec
from streamq.codecs.copy import COPY
from streamq.codecs.microscaled import Microscaled
from streamq.errors import InputError
from streamq.families.quirks import quirks
from streamq.models.config import model_type_of
from streamq.models.weights import Model, TargetTensor
from streamq.recipes import schemes
from streamq.recipes.dialects.compressed_config import EVERY_LINEAR, REGEX, TARGET
from streamq.targets.compressed import activations, kv_cache, vllm
from streamq.targets.compressed.module_patterns import Pattern, linear_layers, patterns_of
from streamq.targets.compressed.modules import ExpertLoading, ModuleModel
from streamq.targets.compressed.target import (
    TRANSFORMERS,
    ModuleTarget,
    compressed,
    dense_layers,
    of_renamed_layers,
)
from streamq.targets.target import VLLM, ActivationScales, Decision, Files, Request


class CompressedTensorsTarget(ModuleTarget):
    name = TARGET
    default_sizes = (4, 128)
    tested_as = ("transformers", "published")

    def expert_loading(self, checkpoint: Checkpoint, runtime: str | None) -> ExpertLoading:
        model_type, known = model_type_of(checkpoint), quirks().transformers
        if runtime == VLLM:
            return vllm.expert_loading(model_type)
        if model_type in known.fused_experts_only:
            obstacle = (
                f"{TRANSFORMERS} loads the experts of {model_type} only fused and unquantized"
            )
            if runtime is None and model_type in quirks().vllm.separate_experts:
                obstacle += ". With --runtime vllm they are quantized, and only vLLM loads them"
            return ExpertLoading(obstacle)
        return ExpertLoading(numbered=model_type in known.numbered_experts)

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
            # MLX's nvfp4 meant only weights here before the preset of that name was written.
            name = schemes.SCHEMES["NVFP4A16" if name == "nvfp4" else name.upper()]
        elif isinstance(codec, Affine):
            name = f"ct-int{codec.bits}-g{codec.block}"
        elif isinstance(codec, CompressedCodec):
            name = name.replace("ar-", "ct-")
        return COMPRESSED_CODECS.get(name, codec)

    def fallbacks(self, codec: Codec) -> tuple[Codec, ...]:
        if isinstance(codec, CompressedCodec) and codec.kind == "fp8-block":
            return (COMPRESSED_CODECS[codec.name.replace("block", "channel")],)
        return codec.smaller_blocks()

    def with_measurable_inputs(self, model: Model, decisions: list[Decision]) -> list[Decision]:
        assert isinstance(model, ModuleModel)
        return activations.with_measurable_inputs(model, decisions, self.fused_group)

    def activation_scales(
        self,
        model: Model,
        decisions: Sequence[Decision],
        request: Request,
        found: Mapping[str, float],
    ) -> ActivationScales:
        assert isinstance(model, ModuleModel)
        return ActivationScales(
            activations.input_scales(model, decisions, self.fused_group, found),
            activations.cache_scales(model, found) if request.kv_cache else {},
        )

    def files(self, model: Model, decisions: Sequence[Decision], request: Request) -> Files:
        if request.kv_cache and not any(decision.codec.quantizes for decision in decisions):
            raise InputError(
                "--kv-cache goes with quantized weights, and this job has none. Add a preset, "
                "such as --recipe FP8, or leave out --kv-cache."
            )
        return super().files(model, decisions, request)

    def quantization_config(
        self, model: Model, decisions: Sequence[Decision], request: Request
    ) -> dict[str, Any]:
        patterns = patterns_of(decisions)
        targets = _targets(decisions, patterns)
        for pattern in self.patterns_for_vllm(model, decisions):
            if pattern.codec == COPY:
                patterns.append(pattern)
            else:
                targets[pattern.codec].append(_target(pattern))
        groups = [_group(compressed(codec), own) for codec, own in targets.items()]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": [_target(pattern) for pattern in patterns if pattern.codec == COPY],
            **({"kv_cache_scheme": kv_cache.SCHEME} if request.kv_cache else {}),
        }

    def further_patterns(self, model: ModuleModel, decisions: Sequence[Decision]) -> list[Pattern]:
        return vllm.further_patterns(model, decisions, _usual_codec(decisions))

    def loading_faults(self, model: ModuleModel, decisions: Sequence[Decision]) -> Iterator[str]:
        model_type, known = model_type_of(model.checkpoint), quirks().transformers
        merges = known.merges_experts(model_type)
        if model.has_cut_experts and not merges and model_type not in known.separate_experts:
            yield (
                f"The fused experts are written one by one, and {TRANSFORMERS} is not known to "
                f"load {model_type} that way. Check that loading reports no missing keys."
            )
        if not (groups := _targets(decisions, patterns_of(decisions))):
            return
        # It loads no prediction layers either.
        loaded = [d for d in decisions if d.reason != activations.NOT_RUN]
        if merges:
            named = (codec for codec, own in groups.items() if any("experts" in t for t in own))
            yield from _of_experts(loaded, next(named, next(iter(groups))))
        if model_type in known.split_layers:
            yield (
                f"{TRANSFORMERS} splits linear layers of {model_type} as it loads them, which it "
                "cannot do once they are packed."
            )
        if (user := _reader_of_weights(model.checkpoint)) and any(map(_is_packed, decisions)):
            yield (
                f"{user} uses weights that {TRANSFORMERS} has not yet unpacked, and fails. Load it "
                "with quantization_config=CompressedTensorsConfig(dequantize=True), or use "
                "--recipe FP8_DYNAMIC."
            )
        if model.quantizes_cache and model_type in known.uneven_attention:
            yield (
                f"{TRANSFORMERS} cannot load {model_type} with --kv-cache, since its layers differ "
                "in their heads."
            )
        wrapper = (model.checkpoint.config or {}).get("model_type")
        if wrapper in known.failing_wrappers:
            yield (
                f"{TRANSFORMERS} can fail to load a quantized {wrapper}, as it converts the "
                "weights."
            )
        if model_type in known.float32_positions and any(
            d.tensor.dtype != "F32" for d in decisions
        ):
            yield (
                f"Load this with dtype=torch.float32: {TRANSFORMERS} keeps the positions of a "
                f"quantized {model_type} in float32, and fails on narrower weights."
            )
        yield from of_renamed_layers(model_type, loaded)
        yield from _of_joined_layers(model) if model.runtime else ()

    def doubts(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        assert isinstance(model, ModuleModel)
        applies = not model.runtime and any(decision.codec.quantizes for decision in decisions)
        return super().doubts(model, decisions) + list(_of_joined_layers(model)) * applies

    def notes(self, decisions: Sequence[Decision], request: Request) -> list[str]:
        dense = [d for d in dense_layers(decisions) if d.codec.quantizes]
        if request.runtime == VLLM or len({d.codec for d in dense}) <= 1:
            return []
        return [
            f"Load this mixture without dequantize=True: with it, {TRANSFORMERS} decodes every "
            f"dense layer by one scheme, and fails or computes wrong values.{_one_size(dense)}"
        ]


def _of_joined_layers(model: Model) -> Iterator[str]:
    if (model_type := model_type_of(model.checkpoint)) in quirks().transformers.joined_layers:
        yield (
            f"{TRANSFORMERS} cannot load a quantized {model_type}, since it fails to join some "
            "tensors. vLLM loads it."
        )


def _reader_of_weights(checkpoint: Checkpoint) -> str | None:
    """Packed layers get their weights only when the whole model is first called."""
    if (model_type := model_type_of(checkpoint)) in quirks().transformers.needs_weight:
        return f"The code of {model_type}"
    if (checkpoint.config or {}).get("is_encoder_decoder"):
        return "`generate` runs the encoder first, so it"
    return "sentence-transformers" if MODULES in checkpoint.side_files else None


def _one_size(dense: Sequence[Decision]) -> str:
    """The cure, where only fallbacks to smaller groups made the mixture."""
    codecs = {compressed(d.codec) for d in dense}
    if len({d.codec for d in dense if not d.is_fallback}) > 1:
        return ""
    if len({(c.kind, c.bits, c.symmetric) for c in codecs}) > 1:
        return ""
    return f" For one scheme, give --group-size {min(codec.block for codec in codecs)}."


def _usual_codec(decisions: Sequence[Decision]) -> Codec:
    quantized = [decision for decision in decisions if decision.codec != COPY]
    dense = [d for d in quantized if d.tensor.weights[0].expert is None]
    return Counter(d.codec for d in dense or quantized).most_common(1)[0][0]


def _targets(decisions: Sequence[Decision], patterns: list[Pattern]) -> dict[Codec, list[str]]:
    """The commonest codec of the dense layers has the target Linear.

    transformers decodes experts by the first group with "experts" in a pattern, and else by the
    first with a plain target. So the experts' group comes first.
    """
    quantized = [decision for decision in decisions if decision.codec != COPY]
    counts = Counter(decision.codec for decision in quantized)
    usual = [_usual_codec(decisions)] if quantized else []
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


def _is_packed(decision: Decision) -> bool:
    codec = decision.codec
    return isinstance(codec, CompressedCodec) and (codec.kind == "int" or codec.bits == 4)


def _of_experts(decisions: Sequence[Decision], assumed: Codec) -> Iterator[str]:
    """`assumed` is the codec by which transformers would decode every expert."""
    experts = [
        d for d in linear_layers(decisions).values() if d.tensor.weights[0].expert is not None
    ]
    codecs = list(dict.fromkeys(d.codec for d in experts))
    quantized = [codec for codec in codecs if isinstance(codec, CompressedCodec)]
    if len(quantized) > 1:
        yield (
            f"{TRANSFORMERS} decodes the experts of all layers by one scheme, so with "
            f"{' and '.join(codec.name for codec in quantized)} it fails or computes wrong values."
        )
    assert isinstance(assumed, CompressedCodec)
    if len(quantized) < len(codecs) and (assumed.kind == "int" or assumed.bits == 4):
        yield f"{TRANSFORMERS} cannot load unquantized experts beside {assumed.name}."
    for codec in quantized:
        if codec.kind == "nvfp4":
            yield (
                f"{TRANSFORMERS} loads {codec.name} experts without their global scale, and "
                "computes wrong values with no error."
            )
        elif codec.kind == "int8-channel":
            yield f"{TRANSFORMERS} cannot load {codec.name} experts: it expects packed integers."
        elif not codec.symmetric:
            yield f"{TRANSFORMERS} cannot load {codec.name} experts: it drops their zero points."
        elif codec.bits == 8 and codec.kind in ("mx", "fp8-block"):
            # It multiplies codes by scales as they are, which is right for a single block.
            largest = max(max(d.tensor.shape) for d in experts if d.codec == codec)
            if codec.kind == "mx" or largest > codec.block:
                yield (
                    f"{TRANSFORMERS} cannot load {codec.name} experts: it expects a scale for a "
                    "row."
                )
