from streamq.families.arithmetic.layer import LayerSpec
from streamq.families.qwen3_5 import arithmetic
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    normalizes = bool(config.values["norm_topk_prob"])
    return arithmetic.layer_spec(config, layer)._replace(normalizes_scores=normalizes)
