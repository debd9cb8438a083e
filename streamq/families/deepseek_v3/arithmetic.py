from streamq.families.arithmetic.attention import latent_attention
from streamq.families.arithmetic.decoder import sigmoid_routing
from streamq.families.arithmetic.layer import LayerSpec
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    return sigmoid_routing(config, layer)._replace(
        mixer=latent_attention,
        head_size=config.count("query_head_dim"),
        rotary=config.count("qk_rope_head_dim"),
        adjacent_pairs=config.values["rope_interleave"],
    )
