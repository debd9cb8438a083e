from functools import partial

from streamq.families.arithmetic.attention import latent_attention
from streamq.families.arithmetic.decoder import activation, number, sigmoid_routing
from streamq.families.arithmetic.layer import LayerSpec
from streamq.families.arithmetic.mixers import channel_delta_net
from streamq.families.arithmetic.streams import cross_streams, spread
from streamq.families.parts.delta_attention import lower_bound
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    limited = activation(config, "hidden_act", number(config, "swiglu_limit", 0), early=True)
    delta = partial(channel_delta_net, lower_bound(config))
    return sigmoid_routing(config, layer, own=limited)._replace(
        after_embedding=partial(spread, config.count("hc_mult")),
        cross=cross_streams,
        before_final_norm=lambda _, streams: streams.mean(axis=1),
        mixer=delta if config.values["recurrent"] else latent_attention,
        rotary=0,
    )
