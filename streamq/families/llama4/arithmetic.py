from streamq.families.arithmetic.decoder import decoder
from streamq.families.arithmetic.layer import LayerSpec
from streamq.families.arithmetic.numerics import sigmoid
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    usual, has_rope = decoder(config, layer), bool(config.values["no_rope_layers"][layer])
    return usual._replace(
        rotary=usual.rotary * has_rope,
        adjacent_pairs=True,
        normalizes_heads=has_rope and bool(config.values["use_qk_norm"]),
        scoring=sigmoid,
        normalizes_scores=False,
        weighs_inputs=True,
    )
