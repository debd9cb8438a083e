import numpy as np

from streamq.containers.gguf_values import booleans
from streamq.families.gguf_metadata import DIVISORS, Hyperparameters
from streamq.models.config import FULL, SLIDING
from streamq.models.rope import rope_of

_UNROTATED = 1e30  # A divisor that leaves no angle at any position.


def describe(hparams: Hyperparameters) -> None:
    config = hparams.config
    if config.values.get("use_bidirectional_attention") == "all":
        raise hparams.refusal('use_bidirectional_attention = "all"')
    _describe_layers(hparams)
    _describe_ropes(hparams)
    # Without this key llama.cpp caps at 30.
    hparams.put_real("final_logit_softcapping", config.real("final_logit_softcapping", default=0.0))
    width = config.count_or_zero("hidden_size_per_layer_input")
    if width and config.count("vocab_size_per_layer_input") != config.count("vocab_size"):
        raise hparams.refusal("a vocab_size_per_layer_input other than vocab_size")
    hparams.put_count("embedding_length_per_layer_input", width)
    if config.experts:
        hparams.put_count("expert_count", config.experts)
        hparams.put_count("expert_used_count", config.count("top_k_experts"))
        hparams.put_count("expert_feed_forward_length", config.count("moe_intermediate_size"))


def _describe_layers(hparams: Hyperparameters) -> None:
    config = hparams.config
    kinds, shared = config.values["layer_types"], config.count_or_zero("num_kv_shared_layers")
    if SLIDING not in kinds:
        raise hparams.refusal("no sliding layer in layer_types")
    # llama.cpp lends the keys of the last two layers that have any, whatever their kinds.
    if shared and kinds[:-shared][-2:] != [SLIDING, FULL]:
        raise hparams.refusal("shared keys that do not follow a sliding layer and then a full one")
    hparams.put_count("attention.shared_kv_layers", shared)
    hparams.keys["attention.sliding_window_pattern"] = booleans(kind == SLIDING for kind in kinds)
    layers = [config.at(layer) for layer in range(config.layers)]
    hparams.put_by_layer(
        "attention.head_count_kv", [at.count("num_key_value_heads") for at in layers]
    )
    hparams.put_by_layer("feed_forward_length", [at.count("intermediate_size") for at in layers])


def _describe_ropes(hparams: Hyperparameters) -> None:
    """Only the full layers have a table of divisors."""
    config, ropes = hparams.config, {}
    for layers, kinds in ((SLIDING, ["default"]), (FULL, ["default", "linear", "proportional"])):
        rope = ropes[layers] = rope_of(config, config.values["layer_types"].index(layers))
        if rope.kind not in kinds or rope.channels != rope.size:
            given = config.values["rope_parameters"][layers]
            raise hparams.refusal(f"rope_parameters.{layers} = {given!r:.200}")
    full = ropes[FULL]
    if full.size % 2:
        raise hparams.refusal(f"global_head_dim = {full.size}")
    hparams.put_real("rope.freq_base", full.theta)
    hparams.put_real("rope.freq_base_swa", ropes[SLIDING].theta)
    hparams.computed[DIVISORS] = np.minimum(full.divisors(), _UNROTATED).astype(np.float32)
