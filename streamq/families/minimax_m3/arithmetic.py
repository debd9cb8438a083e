from functools import partial

from streamq.families.arithmetic.decoder import number, sigmoid_routing
from streamq.families.arithmetic.feedforward import offset_glu
from streamq.families.arithmetic.layer import LayerSpec
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    activation = partial(offset_glu, config.real("swiglu_alpha"), number(config, "swiglu_limit", 7))
    offset = float(config.values["use_gemma_norm"])
    return sigmoid_routing(config, layer, own=activation)._replace(norm_offset=offset)
