from streamq.families.arithmetic.decoder import decoder
from streamq.families.arithmetic.layer import LayerSpec
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    return decoder(config, layer)._replace(normalizes_scores=bool(config.values["norm_topk_prob"]))
