from streamq.containers.gguf_values import boolean, booleans
from streamq.families.gguf_metadata import Hyperparameters


def describe(hparams: Hyperparameters) -> None:
    config, kinds = hparams.config, hparams.config.values["mlp_layer_types"]
    if kinds != sorted(kinds):
        raise hparams.refusal("a dense layer after one with experts")
    shared, rest = divmod(
        config.count("shared_intermediate_size"), config.count("intermediate_size")
    )
    if rest:
        raise hparams.refusal("a shared_intermediate_size that intermediate_size does not divide")
    hparams.put_count("leading_dense_block_count", kinds.count("dense"))
    hparams.put_count("expert_shared_count", shared)
    hparams.keys["expert_weights_norm"] = boolean(True)
    hparams.put_count("attention.indexer.local_blocks", config.count_or_zero("index_local_blocks"))
    indexed = (config.at(layer).values["indexed"] for layer in range(config.layers))
    hparams.keys["attention.indexer.types"] = booleans(indexed)
