from streamq.families.arithmetic.decoder import decoder, number
from streamq.families.arithmetic.layer import LayerSpec
from streamq.models.family import ModelConfig

SEARCH_IS_DEFAULT = True  # docs/reference/quality.md has measured that it helps, on a real model.


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    return decoder(config, layer)._replace(
        attention_scale=number(config, "attention_multiplier", 1),
        embedding_scale=number(config, "embedding_multiplier", 1),
        residual_scale=number(config, "residual_multiplier", 1),
    )
