"""What auto-round's loader for transformers needs, and what it cannot load."""

from collections.abc import Iterator, Sequence

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs.compressed import CompressedCodec
from streamq.models.modules import ExpertLoading, ModuleModel, model_type_of
from streamq.models.roles import Role
from streamq.models.weights import Model
from streamq.targets.compressed import model_types
from streamq.targets.compressed.module_patterns import stack_of
from streamq.targets.compressed.transformers_limits import of_renamed_layers
from streamq.targets.target import Decision

RUNTIME = "auto-round 0.16.1"
# It gives the experts linear layers named gate_proj, up_proj and down_proj, whatever the type.
_KNOWN_TO_UNFUSE = model_types.MERGED | {
    "gemma4_text",
    "gpt_oss",
    "granitemoe",
    "llama4_text",
    "qwen3_vl_moe_text",
}


def expert_loading(checkpoint: Checkpoint) -> ExpertLoading:
    config = checkpoint.config or {}
    if config.get("model_type") == "llama4_text":
        return ExpertLoading(f"{RUNTIME} loads the experts of llama4_text only fused")
    is_numbered = model_type_of(checkpoint) in model_types.NUMBERED
    return ExpertLoading(spelled_out=is_numbered and not _has_own_code(checkpoint))


def obstacle(name: str) -> str | None:
    """It replaces only plain Linear modules, and would take a subclass's codes for weights."""
    if name.endswith((".wo_a.weight", ".o_a_proj.weight")):
        return f"{RUNTIME} has no quantized form of a grouped linear layer"
    return None


def misses_blocks(model: Model) -> bool:
    """Whether it would find no layer by block_name_to_quantize, and load codes as weights."""
    stacks = (stack_of(weight.stored.name) for weight in model.weights)
    wrapper = str((model.checkpoint.config or {}).get("model_type"))
    return wrapper in model_types.MOVED and "model.language_model.layers" not in stacks


def misreadings(model: ModuleModel, decisions: Sequence[Decision]) -> Iterator[str]:
    model_type = model_type_of(model.checkpoint)
    codecs = dict.fromkeys(d.codec for d in decisions if isinstance(d.codec, CompressedCodec))
    for codec in codecs:
        if codec.activation_bits != codec.bits:
            yield (
                f"{RUNTIME} has no backend for {codec.name}: it needs activations as wide as the "
                "weights, as in MXFP4 and MXFP8."
            )
    if not codecs:
        return
    if model.has_cut_experts and model_type not in _KNOWN_TO_UNFUSE:
        yield (
            f"The fused experts are written one by one, and {RUNTIME} is not known to load "
            f"{model_type} that way. Check that loading reports no missing keys."
        )
    if model_type in model_types.NUMBERED and _has_own_code(model.checkpoint):
        yield (
            f"Load this with trust_remote_code=True: in transformers' own {model_type}, {RUNTIME} "
            "does not find experts named w1, w2 and w3, and leaves them random."
        )
    if model_type in model_types.SPLIT:
        yield (
            f"{RUNTIME} does not split the linear layers of {model_type} as transformers needs, "
            "and leaves them random."
        )
    if misses_blocks(model) and any(
        d.tensor.role is Role.TOWER and d.codec.quantizes for d in decisions
    ):
        yield (
            f"{RUNTIME} can miss the layers of a tower that transformers renames, and then "
            "computes wrong values with only a logged report. Leave the towers unquantized."
        )
    if model_type == "falcon":
        yield (
            f"{RUNTIME} does not take falcon's linear layers for such, and computes wrong values "
            "with only a logged report."
        )
    replaceable = [decision for decision in decisions if not obstacle(decision.tensor.name)]
    yield from of_renamed_layers(model_type, replaceable)


def _has_own_code(checkpoint: Checkpoint) -> bool:
    return "auto_map" in (checkpoint.config or {})
