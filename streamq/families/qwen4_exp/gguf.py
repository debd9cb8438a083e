from streamq.containers.gguf_values import i32s
from streamq.families.gguf_architecture import Placed
from streamq.families.gguf_metadata import Hyperparameters
from streamq.families.qwen3_5 import gguf as qwen3_5
from streamq.families.qwen4_exp.config import end_of_text
from streamq.models.family import ModelConfig
from streamq.models.weights import Weight


def describe(hparams: Hyperparameters) -> None:
    qwen3_5.describe(hparams)
    config = hparams.config
    ratio = config.count("indexer_compress_ratio")
    if ratio == 1 or config.count("indexer_budget") % ratio:
        raise hparams.refusal(f"indexer_compress_ratio = {ratio}")
    layers = [config.at(layer) for layer in range(hparams.blocks)]
    ratios = (ratio * own.values["full_attention"] for own in layers)
    hparams.keys["attention.compress_ratios"] = i32s(ratios)
    if not (numbers := [n for n, own in enumerate(layers) if own.values.get("has_ngrams")]):
        return
    if len(numbers) > 1 or layers[numbers[0]].values["full_attention"]:
        raise hparams.refusal(f"ple_layer_ids = {config.values['ple_layer_ids']}")
    if config.count("ple_embed_dim") != config.count("hidden_size"):
        raise hparams.refusal("a ple_embed_dim other than hidden_size")
    hparams.keys["ple.layers"] = i32s(numbers)
    for key, setting in {
        "ple.ngram_size": "ngram_size",
        "ple.heads_per_ngram": "heads_per_ngram",
        "ple.conv_kernel": "ple_conv_kernel_size",
        "embedding_length_per_layer_input": "ngram_width",
    }.items():
        hparams.put_count(key, layers[numbers[0]].count(setting))
    hparams.put_count("ple.eos_token_id", end_of_text(config))
    if type(image := config.whole.get("image_token_id")) is int and image > 0:
        hparams.put_count("ple.image_token_id", image)


def place(name: str, key: str, weight: Weight, config: ModelConfig) -> Placed:
    if key.startswith("ngram_table"):  # It lies outside the blocks.
        return {name.split(".", 2)[2]: [weight]}
    if key == "index_q":
        size, heads = config.count("indexer_head_dim"), config.count("indexer_n_heads")
        *queries, own_key = weight.blocks(size, range(heads + 1))
        return {name: queries, name.replace("q_proj", "k_proj"): [own_key]}
    return qwen3_5.place(name, key, weight, config)
