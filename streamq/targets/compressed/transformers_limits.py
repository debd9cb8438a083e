"""What transformers cannot load of compressed-tensors, or loads and then computes wrongly."""

from collections.abc import Iterator, Sequence

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs.codec import Codec
from streamq.codecs.compressed import CompressedCodec
from streamq.models.modules import ExpertLoading, ModuleModel, model_type_of
from streamq.models.roles import Role
from streamq.targets.compressed import model_types
from streamq.targets.compressed.module_patterns import linear_layers
from streamq.targets.target import Decision

RUNTIME = "transformers 5.27"


def expert_loading(checkpoint: Checkpoint) -> ExpertLoading:
    model_type = model_type_of(checkpoint)
    if model_type in model_types.FUSED_ONLY:
        return ExpertLoading(
            f"{RUNTIME} loads the experts of {model_type} only fused and unquantized"
        )
    return ExpertLoading(numbered=model_type in model_types.NUMBERED)


def misreadings(
    model: ModuleModel, decisions: Sequence[Decision], for_experts: Codec | None
) -> Iterator[str]:
    """`for_experts` is the codec by which transformers would decode every expert."""
    model_type = model_type_of(model.checkpoint)
    merges = model_type in model_types.MERGED
    if model.has_cut_experts and not merges and model_type not in model_types.SEPARATE:
        yield (
            f"The fused experts are written one by one, and {RUNTIME} is not known to load "
            f"{model_type} that way. Check that loading reports no missing keys."
        )
    if for_experts is None:
        return
    if merges:
        yield from _of_experts(decisions, for_experts)
    if model_type in model_types.SPLIT:
        yield (
            f"{RUNTIME} splits linear layers of {model_type} as it loads them, which it cannot do "
            "once they are packed."
        )
    if model_type in model_types.NEED_WEIGHT and any(map(_is_packed, decisions)):
        yield (
            f"{RUNTIME} cannot load {model_type} with integers or 4-bit floats. Try FP8_DYNAMIC."
        )
    if (model.checkpoint.config or {}).get("model_type") == "step3p7":
        yield f"{RUNTIME} can fail to load a quantized step3p7, as it converts the weights."
    if model_type == "ctrl" and any(d.tensor.dtype != "F32" for d in decisions):
        yield (
            f"Load this with dtype=torch.float32: {RUNTIME} keeps the positions of a quantized "
            "ctrl in float32, and fails on narrower weights."
        )
    yield from of_renamed_layers(model_type, decisions)


def of_renamed_layers(model_type: str, decisions: Sequence[Decision]) -> Iterator[str]:
    outside = (Role.ROUTER, Role.TOWER, Role.OUTER, Role.HEAD)
    codecs = {d.codec for d in _dense(decisions) if d.tensor.role not in outside}
    if model_type in model_types.RENAMED and len(codecs) > 1:
        yield (
            f"{RUNTIME} renames linear layers of {model_type}, so the config's names can miss "
            "them, and it then loads random weights. Give all but the experts one codec."
        )


def notes(decisions: Sequence[Decision]) -> Iterator[str]:
    if len({d.codec for d in _dense(decisions) if d.codec.quantizes}) > 1:
        yield (
            f"Load this mixture without dequantize=True: with it, {RUNTIME} decodes every dense "
            "layer by one scheme, and fails or computes wrong values."
        )


def _dense(decisions: Sequence[Decision]) -> Iterator[Decision]:
    return (d for d in linear_layers(decisions).values() if d.tensor.weights[0].expert is None)


def _is_packed(decision: Decision) -> bool:
    codec = decision.codec
    return isinstance(codec, CompressedCodec) and (codec.kind == "int" or codec.bits == 4)


def _of_experts(decisions: Sequence[Decision], assumed: Codec) -> Iterator[str]:
    experts = [
        d for d in linear_layers(decisions).values() if d.tensor.weights[0].expert is not None
    ]
    codecs = list(dict.fromkeys(d.codec for d in experts))
    quantized = [codec for codec in codecs if isinstance(codec, CompressedCodec)]
    if len(quantized) > 1:
        yield (
            f"{RUNTIME} decodes the experts of all layers by one scheme, so with "
            f"{' and '.join(codec.name for codec in quantized)} it fails or computes wrong values."
        )
    assert isinstance(assumed, CompressedCodec)
    if len(quantized) < len(codecs) and (assumed.kind == "int" or assumed.bits == 4):
        yield f"{RUNTIME} cannot load unquantized experts beside {assumed.name}."
    for codec in quantized:
        if codec.kind == "nvfp4":
            yield (
                f"{RUNTIME} loads {codec.name} experts without their global scale, and computes "
                "wrong values with no error."
            )
        elif not codec.symmetric:
            yield f"{RUNTIME} cannot load {codec.name} experts: it drops their zero points."
        elif codec.bits == 8 and codec.kind in ("mx", "fp8-block"):
            # It multiplies codes by scales as they are, which is right for a single block.
            largest = max(max(d.tensor.shape) for d in experts if d.codec == codec)
            if codec.kind == "mx" or largest > codec.block:
                yield f"{RUNTIME} cannot load {codec.name} experts: it expects a scale for a row."
