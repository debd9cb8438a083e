"""An AutoRound checkpoint in the packing of compressed-tensors: MXFP4 and MXFP8."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs.codec import Codec
from streamq.codecs.compressed import COMPRESSED_CODECS, CompressedCodec
from streamq.codecs.copy import COPY
from streamq.codecs.microscaled import Microscaled
from streamq.errors import InputError
from streamq.models.modules import ExpertLoading, ModuleModel
from streamq.models.weights import Model
from streamq.recipes.dialects.auto_round import PACKING, TARGET
from streamq.targets.compressed import auto_round_limits
from streamq.targets.compressed.module_patterns import linear_layers, patterns_of, stack_of
from streamq.targets.compressed.target import ModuleTarget, compressed
from streamq.targets.target import Decision, Request, TargetTensor

_GROUP_SIZE = 32


class AutoRoundTarget(ModuleTarget):
    name = TARGET
    default_sizes = (8, _GROUP_SIZE)

    def expert_loading(self, checkpoint: Checkpoint) -> ExpertLoading:
        return auto_round_limits.expert_loading(checkpoint)

    def arrange(self, model: Model) -> list[TargetTensor]:
        return [
            replace(tensor, refusal=tensor.refusal or auto_round_limits.obstacle(tensor.name))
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
        quantized = {n: d.codec for n, d in linear_layers(decisions).items() if d.codec != COPY}
        usual = Counter(quantized.values()).most_common(1)[0][0]
        if not (blocks := sorted({stack for name in quantized if (stack := stack_of(name))})):
            raise InputError(
                "auto-round misreads a model in which nothing within the numbered layers is "
                "quantized. Quantize some of them too, or use --to compressed-tensors."
            )
        lists_all = auto_round_limits.misses_blocks(model)  # Patterns hold under any prefix.
        extra = {
            (f"^{pattern.text}" if pattern.is_regex else pattern.text): _scheme(pattern.codec)
            for pattern in patterns_of(decisions)
            if lists_all or pattern.codec != usual or not pattern.is_regex
        }
        return {
            "quant_method": self.name,
            "packing_format": PACKING,
            **_scheme(usual),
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

    def misreadings(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        assert isinstance(model, ModuleModel)
        return list(auto_round_limits.misreadings(model, decisions))

    def notes(self, decisions: Sequence[Decision], request: Request) -> list[str]:
        return [] if request.iters else ["iters: 0. No AutoRound tuning ran; --text FILE tunes."]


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
