import numpy as np

from streamq.containers.gguf_values import booleans
from streamq.models.respelling import FULL, SLIDING, rope_kind
from streamq.targets.gguf.architectures.rope import DIVISORS
from streamq.targets.gguf.architectures.sheet import Sheet

_UNROTATED = 1e30  # A divisor that leaves no angle at any position.


def describe(sheet: Sheet) -> None:
    config = sheet.config
    if config.values.get("use_bidirectional_attention") == "all":
        raise sheet.refusal('use_bidirectional_attention = "all"')
    _describe_layers(sheet)
    _describe_ropes(sheet)
    # Without this key llama.cpp caps at 30.
    sheet.put_real("final_logit_softcapping", sheet.real("final_logit_softcapping", default=0.0))
    width = config.count_or_zero("hidden_size_per_layer_input")
    if width and config.count("vocab_size_per_layer_input") != config.count("vocab_size"):
        raise sheet.refusal("a vocab_size_per_layer_input other than vocab_size")
    sheet.put_count("embedding_length_per_layer_input", width)
    if config.experts:
        sheet.put_count("expert_count", config.experts)
        sheet.put_count("expert_used_count", config.count("top_k_experts"))
        sheet.put_count("expert_feed_forward_length", config.count("moe_intermediate_size"))


def _describe_layers(sheet: Sheet) -> None:
    config = sheet.config
    kinds, shared = config.values["layer_types"], config.count_or_zero("num_kv_shared_layers")
    if SLIDING not in kinds:
        raise sheet.refusal("no sliding layer in layer_types")
    # llama.cpp lends the keys of the last two layers that have any, whatever their kinds.
    if shared and kinds[:-shared][-2:] != [SLIDING, FULL]:
        raise sheet.refusal("shared keys that do not follow a sliding layer and then a full one")
    sheet.put_count("attention.shared_kv_layers", shared)
    sheet.keys["attention.sliding_window_pattern"] = booleans(kind == SLIDING for kind in kinds)
    layers = [config.at(layer) for layer in range(config.layers)]
    sheet.put_by_layer(
        "attention.head_count_kv", [at.count("num_key_value_heads") for at in layers]
    )
    sheet.put_by_layer("feed_forward_length", [at.count("intermediate_size") for at in layers])


def _describe_ropes(sheet: Sheet) -> None:
    """Only the full layers have a table of divisors."""
    ropes = sheet.config.values["rope_parameters"]
    for layers, kinds in ((SLIDING, ["default"]), (FULL, ["default", "linear", "proportional"])):
        kind, share = (
            rope_kind(ropes[layers]),
            sheet.real("partial_rotary_factor", ropes[layers], 1),
        )
        if kind not in kinds or share > 1 or (share < 1 and kind != "proportional"):
            raise sheet.refusal(f"rope_parameters.{layers} = {ropes[layers]!r:.200}")
    full, size = ropes[FULL], sheet.config.count("global_head_dim")
    if size % 2:
        raise sheet.refusal(f"global_head_dim = {size}")
    sheet.put_real("rope.freq_base", sheet.real("rope_theta", full))
    sheet.put_real("rope.freq_base_swa", sheet.real("rope_theta", ropes[SLIDING]))
    rotated = int(sheet.real("partial_rotary_factor", full, 1) * size // 2)
    divisors = np.full(size // 2, _UNROTATED, np.float32)
    divisors[:rotated] = 1 if rope_kind(full) == "default" else sheet.real("factor", full, 1)
    sheet.computed[DIVISORS] = divisors
