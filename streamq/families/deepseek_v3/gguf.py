import math

from streamq.families.gguf_metadata import (
    MAGNITUDE,
    Hyperparameters,
    describe_sigmoid_routing,
    yarn_of,
)


def describe(hparams: Hyperparameters) -> None:
    _describe_attention(hparams)
    describe_sigmoid_routing(hparams)
    _describe_yarn(hparams)


def _describe_attention(hparams: Hyperparameters) -> None:
    config = hparams.config.at(None)
    rank = config.count("q_lora_rank") if config.values["q_lora_rank"] else 0
    # llama.cpp takes a model of these sizes for a "lite" one, and does not read its rank.
    is_lite = config.layers in (26, 27) or (config.layers, config.count("vocab_size")) == (
        48,
        128256,
    )
    if rank and is_lite and hparams.architecture == "deepseek2":
        raise hparams.refusal(f"q_lora_rank and {config.layers} layers")
    hparams.put_count("attention.q_lora_rank", rank)
    hparams.put_count("attention.key_length", config.count("latent_and_rope_dim"))
    hparams.put_count("attention.key_length_mla", config.count("query_head_dim"))


def _describe_yarn(hparams: Hyperparameters) -> None:
    """The source scales the rotated part by YaRN's magnitude, and the scores by a gain squared.

    Given a multiplier m other than 0, llama.cpp takes the magnitude from its own key, and
    magnitude * (1 + m * ln(factor)) as the gain. With 0 the gain equals the usual magnitude.
    """
    if not (yarn := yarn_of(hparams)):
        return
    gain = yarn.gain(yarn.mscale_all_dim)
    if math.isclose(gain, yarn.magnitude):
        return
    multiplier = (gain / yarn.magnitude - 1) / math.log(yarn.factor)
    hparams.put_real("rope.scaling.yarn_log_multiplier", multiplier)
    hparams.keys.pop(MAGNITUDE, None)
    magnitude = yarn.magnitude
    if hparams.architecture != "deepseek2":  # The others also scale by this ratio of gains.
        magnitude *= yarn.gain(10 * multiplier) / yarn.gain()
    if not math.isclose(magnitude, 1, rel_tol=1e-12):
        hparams.put_real(MAGNITUDE, magnitude)
