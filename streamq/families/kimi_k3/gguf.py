from streamq.families.gguf_metadata import Hyperparameters, describe_sigmoid_routing
from streamq.families.parts.delta_attention import describe_mixers


def describe(hparams: Hyperparameters) -> None:
    config = hparams.config
    describe_mixers(hparams)
    describe_sigmoid_routing(hparams)
    if config.values["q_lora_rank"]:
        hparams.put_count("attention.q_lora_rank", config.count("q_lora_rank"))
    limit = config.real("activation_situ_linear_beta", default=0)
    hparams.put_real("activation.situ_linear_beta", limit)
