"""The codecs that a budget may choose for each target, and the tensors that must share one."""

from streamq.codecs import CODECS
from streamq.codecs.affine import GROUP_SIZES, WIDTHS, Affine
from streamq.codecs.codec import Codec
from streamq.codecs.copy import COPY
from streamq.codecs.ggml import GGML_CODECS
from streamq.codecs.ggml.codebooks import CODEBOOKS
from streamq.errors import InputError
from streamq.families.quirks import quirks
from streamq.models.config import model_type_of
from streamq.models.weights import Model, TargetTensor
from streamq.targets.compressed.target import ModuleTarget
from streamq.targets.target import Target

_AFFINE = [Affine(bits, size) for bits in WIDTHS for size in GROUP_SIZES]
_GGML_TYPES = "Q2_K Q3_K IQ4_XS Q4_K IQ4_NL Q4_0 Q4_1 Q5_K Q5_0 Q5_1 Q6_K Q8_0"
_CODEBOOKS = [GGML_CODECS[name] for name in CODEBOOKS]
_INTEGERS = ("ct-int4-g{}", "ct-int4-g{}-asym", "ct-int8-g{}")
_MENUS: dict[str, list[Codec]] = {
    "mlx": [*_AFFINE],
    "jang": [*_AFFINE],
    "safetensors": [*_AFFINE],
    "gguf": [*(GGML_CODECS[name] for name in _GGML_TYPES.split()), *_CODEBOOKS],
    "compressed-tensors": [CODECS[kind.format(size)] for kind in _INTEGERS for size in GROUP_SIZES],
    "auto-round": [CODECS["ar-mxfp4-a4"], CODECS["ar-mxfp8-a8"]],
}


class Menu:
    def __init__(
        self, target: Target, model: Model, group_size: int | None, codebooks: bool
    ) -> None:
        if target.name not in _MENUS:
            raise InputError(
                f"--to {target.name} quantizes nothing, so it has no use for a budget. Choose one "
                f"of {', '.join(_MENUS)}."
            )
        self._target = target
        offered = [c for c in _MENUS[target.name] if codebooks or c not in _CODEBOOKS]
        self._codecs = [codec for codec in offered if group_size in (None, codec.block)]
        if not self._codecs:
            raise InputError(
                f"--to {target.name} has no codec with --group-size {group_size!r}. Leave it out, "
                "and the budget chooses the groups too."
            )
        model_type, known = model_type_of(model.checkpoint), quirks().transformers
        merges = known.merges_experts(model_type)
        self._merges_experts = target.name == "compressed-tensors" and merges
        self._renames = isinstance(target, ModuleTarget) and model_type in known.renamed_layers

    def tie(self, tensor: TargetTensor) -> str:
        """A name that the tensors share which the runtime loads only in one codec."""
        is_expert = tensor.weights[0].expert is not None
        if is_expert and self._merges_experts:
            return "the experts of all layers"
        if not is_expert and self._renames:
            return "all but the experts"
        return self._target.codec_group(tensor) or tensor.name

    def codecs(self, tensor: TargetTensor) -> list[Codec]:
        target = self._target
        codecs = [codec for codec in self._codecs if tensor.shape[-1] % codec.block == 0]
        if own := tensor.source_codec:
            kept = target.own_codec(target.kept_codec(own), tensor)
            codecs += [kept] * (target.holds(kept) and kept not in codecs)
        if is_merged := self._merges_experts and tensor.weights[0].expert is not None:
            # transformers drops their zero points, and of the floats reads only MXFP4 rightly.
            codecs = [c for c in codecs if getattr(c, "symmetric", True) and _merges(c)]
        # JANG's loader takes all experts for quantized, and needs something to be.
        # transformers cannot merge unquantized experts beside quantized layers.
        return codecs if codecs and (target.name == "jang" or is_merged) else [*codecs, COPY]


def _merges(codec: Codec) -> bool:
    return codec.name.startswith(("ct-int", "ct-mxfp4"))
