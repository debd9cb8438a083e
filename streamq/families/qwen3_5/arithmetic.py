from functools import partial

from streamq.families.arithmetic.decoder import decoder, divisor
from streamq.families.arithmetic.layer import LayerSpec
from streamq.families.arithmetic.mixers import gated_delta_net
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    groups = divisor(config, "linear_num_key_heads", config.count("linear_num_value_heads"))
    usual, mixer = decoder(config, layer), partial(gated_delta_net, groups)
    return usual if config.values["full_attention"] else usual._replace(mixer=mixer)
