from streamq.containers.gguf_values import boolean, f32s, i32s
from streamq.families.gguf_metadata import Hyperparameters


def describe(hparams: Hyperparameters) -> None:
    config = hparams.config
    hparams.keys["attention.compress_ratios"] = i32s(map(int, config.values["compress_ratios"]))
    hparams.keys["expert_weights_norm"] = boolean(bool(config.values.get("norm_topk_prob", True)))
    hparams.put_count("hash_layer_count", config.values["num_hash_layers"])
    hparams.put_count("embedding_length_out", config.count("hc_mult") * config.count("hidden_size"))
    limits = f32s([config.real("swiglu_limit", default=0)] * config.layers)
    hparams.keys["swiglu_clamp_exp"] = hparams.keys["swiglu_clamp_shexp"] = limits
