from functools import partial

from streamq.families.arithmetic.decoder import divisor, number, sigmoid_routing
from streamq.families.arithmetic.layer import LayerSpec, Part, ProbedLayer, State
from streamq.families.arithmetic.mixers import mamba2
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    usual = sigmoid_routing(config, layer, "mlp_hidden_act")
    mamba = partial(mamba2, divisor(config, "n_groups", config.count("mamba_num_heads")))
    other = usual.mixer if config.values["attention"] else usual.feedforward
    cross = partial(_single, mamba if config.values["mamba"] else other)
    return usual._replace(cross=cross, epsilon=number(config, "layer_norm_epsilon", 1e-5), rotary=0)


def _single(part: Part, layer: ProbedLayer, state: State) -> State:
    return {"hidden": state["hidden"] + part(layer, layer.norm("layer_norm", state["hidden"]))}
