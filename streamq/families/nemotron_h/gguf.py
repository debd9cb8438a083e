from streamq.containers.gguf_values import i32s
from streamq.families.gguf_architecture import Placed
from streamq.families.gguf_metadata import Hyperparameters, describe_groups
from streamq.models.family import ModelConfig
from streamq.models.weights import Weight


def describe(hparams: Hyperparameters) -> None:
    """llama.cpp tells a layer's kind by which of two sizes is zero."""
    config = hparams.config
    kinds = config.values["hybrid_override_pattern"]
    if "E" in kinds and "-" in kinds:
        raise hparams.refusal("both experts and plain MLPs")
    predictors = hparams.blocks - config.layers  # Each has both attention and experts.
    width = config.count("moe_intermediate_size" if "E" in kinds else "intermediate_size")
    for key, size, letters in (
        ("attention.head_count_kv", config.count("num_key_value_heads"), "*"),
        ("feed_forward_length", width, "E-"),
    ):
        hparams.keys[key] = i32s(
            [*(size * (kind in letters) for kind in kinds), *[size] * predictors]
        )
    inner = config.count("mamba_num_heads") * config.count("mamba_head_dim")
    hparams.put_count("ssm.inner_size", inner)
    if "E" in kinds:
        _describe_experts(hparams)


def _describe_experts(hparams: Hyperparameters) -> None:
    config, hparams.architecture = hparams.config, "nemotron_h_moe"
    for key, setting in {
        "expert_count": "n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_count": "n_shared_experts",
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        **({"moe_latent_size": "moe_latent_size"} if config.values.get("moe_latent_size") else {}),
    }.items():
        hparams.put_count(key, config.count(setting))
    hparams.put_real("expert_weights_scale", config.real("routed_scaling_factor"))
    describe_groups(hparams)


def place(name: str, key: str, weight: Weight, config: ModelConfig) -> Placed:
    """A prediction block is two layers here, attention and experts, and one in llama.cpp."""
    if weight.layer is None or weight.layer < config.layers:
        return {name: [weight]}
    values = config.values
    if (values["num_nextn_predict_layers"], values["mtp_hybrid_override_pattern"]) != (1, "*E"):
        return {}
    own = name.split(".", 2)[2]
    if key == "layer_norm" and weight.layer > config.layers:
        own = "post_attention_norm.weight"
    return {f"blk.{config.layers}.{own}": [weight]}
