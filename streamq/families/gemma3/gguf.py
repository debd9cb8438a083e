import math

from msgspec.structs import replace

from streamq.checkpoints.cuts import Formula
from streamq.containers.gguf_values import booleans
from streamq.families.gguf_architecture import Placed
from streamq.families.gguf_metadata import Hyperparameters
from streamq.models.config import SLIDING
from streamq.models.family import ModelConfig
from streamq.models.weights import Weight

_LAYERS_OF_27B = 62


def describe(hparams: Hyperparameters) -> None:
    config = hparams.config
    kinds = config.values["layer_types"]
    hparams.keys["attention.sliding_window_pattern"] = booleans(kind == SLIDING for kind in kinds)
    if cap := config.real("final_logit_softcapping", default=0):
        hparams.put_real("final_logit_softcapping", cap)


def place(name: str, key: str, weight: Weight, config: ModelConfig) -> Placed:
    """llama.cpp guesses the scale of the scores from the depth. The queries' norm corrects it."""
    if key == "attention_q_norm":
        guessed = config.count("head_dim")
        if config.layers == _LAYERS_OF_27B:
            guessed = config.count("hidden_size") // config.count("num_attention_heads")
        gain = math.sqrt(guessed / config.real("query_pre_attn_scalar"))
        weight = replace(weight, formula=Formula(gain))
    return {name: [weight]}
