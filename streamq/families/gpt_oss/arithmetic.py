from streamq.containers.dtypes import Floats
from streamq.families.arithmetic.decoder import decoder, number
from streamq.families.arithmetic.feedforward import glu
from streamq.families.arithmetic.layer import LayerSpec
from streamq.families.arithmetic.numerics import sigmoid
from streamq.models.family import ModelConfig


def layer_spec(config: ModelConfig, layer: int) -> LayerSpec:
    alpha, limit = config.real("swiglu_alpha"), number(config, "swiglu_limit", 7)

    def activation(gates: Floats, ups: Floats) -> tuple[Floats, Floats]:
        opened, passed = glu(lambda own: own * sigmoid(alpha * own), limit, True, gates, ups)
        return opened, passed + 1

    return decoder(config, layer)._replace(expert_activation=activation)
