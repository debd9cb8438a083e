"""How far back each layer attends, as transformers reads a config."""

from streamq.models.config import FULL, SLIDING, layer_count, periodic_layer_types
from streamq.models.family import ModelConfig

WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers")


def layer_kinds(config: ModelConfig) -> list[str]:
    """For each layer, whether its attention is full or sliding."""
    values, facts = config.values, config.model_type
    layers = layer_count(values, config.path)
    has_switch = "use_sliding_window" in facts.defaults or not facts.defaults
    rule = facts.windows if facts.defaults else "all"
    if not (rule and values.get("sliding_window")) or (
        has_switch and not values.get("use_sliding_window")
    ):
        return [FULL] * layers
    if facts.reads_layer_types and isinstance(listed := values.get("layer_types"), list):
        return [SLIDING if kind == SLIDING else FULL for kind in listed[:layers]]
    if rule == "upper":
        lower = config.count_or_zero("max_window_layers")
        return [SLIDING if layer >= lower else FULL for layer in range(layers)]
    if isinstance(rule, int):
        own = values.get("sliding_window_pattern")
        return periodic_layer_types(layers, SLIDING, own if type(own) is int and own > 0 else rule)
    return [SLIDING] * layers


def binding_window(config: ModelConfig) -> int | None:
    """The window, if some layer has it and a context can be longer."""
    if SLIDING not in layer_kinds(config):
        return None
    window = config.count("sliding_window")
    longest = config.real("max_position_embeddings", default=window + 1)
    return window if window < longest or config.values["rope_scaling"] else None
