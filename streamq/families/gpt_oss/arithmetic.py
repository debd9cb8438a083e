from functools import partial

from streamq.families.arithmetic.decoder import decoder, number
from streamq.families.arithmetic.feedforward import offset_glu
from streamq.families.arithmetic.layer import LayerSpec
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    activation = partial(offset_glu, config.real("swiglu_alpha"), number(config, "swiglu_limit", 7))
    return decoder(config, layer)._replace(expert_activation=activation)
