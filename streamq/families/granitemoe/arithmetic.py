from streamq.families.arithmetic.decoder import decoder, number
from streamq.families.arithmetic.layer import LayerSpec
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    return decoder(config, layer)._replace(
        attention_scale=number(config, "attention_multiplier", 1),
        embedding_scale=number(config, "embedding_multiplier", 1),
        residual_scale=number(config, "residual_multiplier", 1),
    )
