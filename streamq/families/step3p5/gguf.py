from dataclasses import replace

import numpy as np

from streamq.containers.gguf_values import boolean, booleans, f32s
from streamq.families.gguf_metadata import DIVISORS, Hyperparameters
from streamq.models.config import FULL, SLIDING
from streamq.models.rope import Rope, rope_of

_TURNING = {FULL: 0.5, SLIDING: 1.0}  # The share of a head's channels, which llama.cpp fixes.


def describe(hparams: Hyperparameters) -> None:
    config = hparams.config
    layers = [config.at(layer) for layer in range(hparams.blocks)]
    hparams.put_by_layer("attention.head_count", [at.count("num_attention_heads") for at in layers])
    groups = [at.count("num_attention_groups") for at in layers]
    hparams.put_by_layer("attention.head_count_kv", groups)
    hparams.keys["attention.sliding_window_pattern"] = booleans(
        at.values["slides"] for at in layers
    )
    hparams.keys["expert_weights_norm"] = boolean(config.values["norm_expert_weight"])
    for key, setting in (("exp", "swiglu_limits"), ("shexp", "swiglu_limits_shared")):
        if limits := config.values[setting]:
            hparams.keys[f"swiglu_clamp_{key}"] = f32s(
                [*limits, *[0] * (len(layers) - len(limits))]
            )
    _describe_ropes(hparams)


def _describe_ropes(hparams: Hyperparameters) -> None:
    config = hparams.config
    ropes: dict[str, Rope] = {}
    kinds, shares = config.values["layer_types"], config.values["partial_rotary_factors"]
    if shares != [_TURNING[kind] for kind in kinds]:
        raise hparams.refusal("partial_rotary_factors other than 0.5 in full layers, and else 1")
    for layer, kind in enumerate(kinds):
        rope = rope_of(config, layer)
        if ropes.setdefault(kind, rope).theta != rope.theta:
            raise hparams.refusal(f"more than one rope_theta among its layers of {kind}")
    for kind, key in ((FULL, "rope.freq_base"), (SLIDING, "rope.freq_base_swa")):
        if kind in ropes:
            hparams.put_real(key, ropes[kind].theta)
    if hparams.computed.pop(DIVISORS, None) is not None and FULL in ropes:
        if config.values["yarn_only_types"] != [FULL]:
            raise hparams.refusal("a rope_scaling in other layers than the full ones")
        divisors = replace(ropes[FULL], share=_TURNING[FULL]).divisors()
        unused = np.ones(config.count("head_dim") // 2 - len(divisors))
        hparams.computed[DIVISORS] = np.concatenate([divisors, unused]).astype(np.float32)
