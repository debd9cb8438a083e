"""A tiny config of each family, for the tests that cover them all with no peer."""

from generate_checkpoint import family_tensors

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "mscale": 1}
SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "torch_dtype": "bfloat16",
    "architectures": ["Model"],
    **dict.fromkeys(("quantization_config", "text_config", "sliding_window", "layer_types")),
}
_TRANSPOSED = ("gpt_oss", "llama4", "qwen3_vl_moe")
ROUTED = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
DELTA = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
FAMILIES = {
    "deepseek_v3": ROUTED | {"rope_scaling": YARN | {"mscale_all_dim": 1}},
    "deepseek_v32": ROUTED,
    "deepseek_v4": ROUTED
    | {"compress_ratios": [4, 128], "num_hash_layers": 1, "num_key_value_heads": 1, "o_groups": 2},
    "gemma3": {"sliding_window": 16, "sliding_window_pattern": 2},
    "gemma4": {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2}
    | {"vocab_size_per_layer_input": 512, "per_layer_config": {"1": {"head_dim": 32}}},
    "glm4_moe": ROUTED,
    "glm5_next": ROUTED
    | {"layer_types": ["linear_attention", "full_attention"], "linear_attn_config": DELTA},
    "glm_moe_dsa": ROUTED | {"index_topk_pattern": "FS"},
    "gpt_oss": {"num_local_experts": 2},
    "granitemoe": {"num_local_experts": 2},
    "kimi_k3": ROUTED
    | {"linear_attn_config": DELTA | {"kda_layers": [1], "use_full_rank_gate": True}}
    | {"attn_res_block_size": 1, "routed_expert_hidden_size": 32, "num_shared_experts": 1},
    "llama": {
        "rope_scaling": YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
    },
    "llama4": {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size_mlp": 64},
    "minimax_m2": {"num_local_experts": 2, "rotary_dim": 64},
    "minimax_m3": {"num_local_experts": 2, "moe_layer_freq": [0, 1], "rotary_dim": 64}
    | {"sparse_attention_config": {"sparse_attention_freq": [0, 1]}},
    "ministral3": {"rope_parameters": YARN | {"rope_theta": 900.0, "llama_4_scaling_beta": 0.1}},
    "mistral": {},
    "mixtral": {"num_local_experts": 2, "sliding_window": 16},
    "nemotron_h": ROUTED | {"hybrid_override_pattern": "M*E", "num_nextn_predict_layers": 1},
    "qwen2": {"rope_parameters": YARN | {"rope_theta": 900.0}, "use_sliding_window": True},
    "qwen3": {},
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_5_moe": {"num_experts": 2, "full_attention_interval": 2},
    "qwen3_moe": {"num_experts": 2, "norm_topk_prob": True},
    "qwen3_next": {"num_experts": 2, "full_attention_interval": 2},
    "qwen3_vl": {"rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]}},
    "qwen3_vl_moe": {"num_experts": 2},
    "qwen4_exp": {"num_experts": 2, "full_attention_interval": 2, "output_gate_type": "sigmoid"}
    | {"indexer_n_heads": 2, "indexer_head_dim": 32, "indexer_budget": 8}
    | {"indexer_compress_ratio": 4, "ple_layer_ids": [1], "heads_per_ngram": 1}
    | {"ngram_vocab_size_base": 50, "split_ngram_parts": 2},
    "step3p5": {"moe_num_experts": 2, "moe_top_k": 2, "moe_layers_enum": "1"}
    | {"num_attention_groups": 2, "rope_theta": [900.0, 300.0], "swiglu_limits": [0, 1.0]},
}


def config_of(family):
    return SIZES | FAMILIES[family] | {"model_type": family}


def tensors_of(family):
    tensors = family_tensors(family, config_of(family), "BF16")
    for name in [name for name in tensors if family in _TRANSPOSED and name.endswith("_proj")]:
        experts, rows, columns = tensors[name].shape  # It stores each expert as [in, out].
        tensors[name] = tensors[name]._replace(shape=(experts, columns, rows))
    return tensors
