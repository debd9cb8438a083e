from streamq.containers.gguf_values import booleans
from streamq.families.gguf_architecture import Placed
from streamq.families.gguf_metadata import Hyperparameters, describe_sections
from streamq.models.config import LINEAR, regular_period
from streamq.models.family import ModelConfig
from streamq.models.weights import Weight


def describe(hparams: Hyperparameters) -> None:
    describe_mixers(hparams)
    describe_sections(hparams, usual=(11, 11, 10))


def describe_mixers(hparams: Hyperparameters) -> None:
    config = hparams.config
    if (size := config.count("linear_value_head_dim")) != config.count("linear_key_head_dim"):
        raise hparams.refusal("a linear_value_head_dim other than linear_key_head_dim")
    hparams.put_count("ssm.inner_size", size * config.count("linear_num_value_heads"))
    is_full = (config.at(layer).values["full_attention"] for layer in range(hparams.blocks))
    hparams.keys["attention.recurrent_layers"] = booleans(not full for full in is_full)
    if period := regular_period(
        config.values["layer_types"], LINEAR
    ):  # Older builds read only this.
        hparams.put_count("full_attention_interval", period)


def place(name: str, key: str, weight: Weight, config: ModelConfig) -> Placed:
    """The source keeps the value heads of one key head together. ggml repeats all the key heads."""
    groups, heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    size, sharing = config.count("linear_value_head_dim"), heads // groups
    if sharing == 1 or not key.startswith("mixer_") or key == "mixer_norm":
        return {name: [weight]}
    if key == "mixer_out":
        return {name: [weight.with_tiled_columns(groups, size)]}
    tiled = [group * sharing + member for member in range(sharing) for group in range(groups)]
    if key in ("mixer_qkv", "mixer_conv"):  # The queries and the keys come first.
        tiled = [*range(2 * groups), *(2 * groups + head for head in tiled)]
    return {name: weight.blocks(weight.shape[0] // len(tiled), tiled)}
