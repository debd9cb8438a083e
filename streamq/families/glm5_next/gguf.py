from streamq.containers.gguf_values import boolean, booleans, f32s
from streamq.families.gguf_metadata import Hyperparameters, describe_sigmoid_routing
from streamq.families.parts.delta_attention import describe_mixers


def describe(hparams: Hyperparameters) -> None:
    config, keys = hparams.config, hparams.keys
    if (pool := config.count("index_kpool")) == 1 or config.count("index_topk") % pool:
        raise hparams.refusal(f"index_kpool = {pool}")
    describe_mixers(hparams)
    describe_sigmoid_routing(hparams)
    del keys["rope.freq_base"]
    hparams.put_count("rope.dimension_count", 0)
    hparams.put_real("attention.layer_norm_epsilon", 1e-6)  # Of the indexer's keys.
    keys["attention.indexer.types"] = booleans(k == "full" for k in config.values["indexer_types"])
    has_tail = bool(config.values["index_kpool_always_select_tail"])
    keys["attention.indexer.kpool_select_tail"] = boolean(has_tail)
    limits = f32s([config.real("swiglu_limit", default=0)] * hparams.blocks)
    keys["swiglu_clamp_exp"] = keys["swiglu_clamp_shexp"] = limits
