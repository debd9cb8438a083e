from streamq.families.arithmetic.decoder import activation, decoder, number
from streamq.families.arithmetic.layer import LayerSpec
from streamq.families.arithmetic.numerics import sigmoid, softmax
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    limits = [number(config, key, 0, layer) for key in ("swiglu_limits_shared", "swiglu_limits")]
    return decoder(config, layer, kv="num_attention_groups")._replace(
        activation=activation(config, "hidden_act", limits[0]),
        expert_activation=activation(config, "hidden_act", limits[1]),
        rotary=int(config.count("head_dim") * number(config, "partial_rotary_factors", 1, layer)),
        routed=config.count("moe_top_k"),
        scoring=sigmoid if config.values["moe_router_activation"] == "sigmoid" else softmax,
        normalizes_scores=bool(config.values["norm_expert_weight"]),
        routed_scale=number(config, "moe_router_scaling_factor", 1),
    )
