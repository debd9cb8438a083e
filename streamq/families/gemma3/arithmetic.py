import math

from streamq.families.arithmetic.decoder import decoder
from streamq.families.arithmetic.layer import LayerSpec, ProbedLayer, State
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    return decoder(config, layer, "hidden_activation")._replace(
        cross=_between_norms,
        norm_offset=1,
        attention_scale=1 / math.sqrt(config.real("query_pre_attn_scalar")),
        embedding_scale=math.sqrt(config.count("hidden_size")),
    )


def _between_norms(layer: ProbedLayer, state: State) -> State:
    hidden, spec = state["hidden"], layer.spec
    attended = spec.mixer(layer, layer.norm("attention_norm", hidden))
    hidden = hidden + layer.norm("attention_output_norm", attended)
    outputs = spec.feedforward(layer, layer.norm("mlp_norm", hidden))
    return {"hidden": hidden + layer.norm("feedforward_output_norm", outputs)}
