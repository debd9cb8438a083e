"""Tiny DeepSeek, GLM, gpt-oss, Qwen3.5 and Gemma 4 models, made and saved by transformers."""

import copy
import shutil

from oracles import torch, transformers

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "num_experts_per_tok": 3,
}
ROPE = {"rope_type": "default", "rope_theta": 777.0}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 900.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
ROUTING = {
    "intermediate_size": 160,
    "moe_intermediate_size": 64,
    "n_routed_experts": 12,
    "first_k_dense_replace": 1,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
DEEPSEEK = ROUTING | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
KIMI = DEEPSEEK | {"n_group": 1, "topk_group": 1, "qk_nope_head_dim": 32, "v_head_dim": 48}
GLM = ROUTING | {"head_dim": 32, "rope_parameters": ROPE | {"partial_rotary_factor": 0.25}}
GPT_OSS = {
    "intermediate_size": 64,
    "num_local_experts": 12,
    "head_dim": 32,
    "sliding_window": 8,
    "rope_parameters": YARN,
}
QWEN = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 12,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
GEMMA = {
    "intermediate_size": 96,
    "head_dim": 16,
    "global_head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 8,
    "hidden_size_per_layer_input": 0,
}
GEMMA_MOE = GEMMA | {
    "enable_moe_block": True,
    "num_experts": 12,
    "top_k_experts": 3,
    "moe_intermediate_size": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 5.0,
}
GEMMA_SHARING = GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": 2 * GEMMA["layer_types"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 224,
}
NARROW = {"moe_intermediate_size": 32}
TOWER = {"hidden_size": 32, "intermediate_size": 32}
TOWERS = {
    "kimi_k25": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
    "qwen3_5_moe": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe"),
        TOWER
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]},
    ),
    "glm5_next": TOWER
    | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "projection_intermediate_size": 32},
    "minimax_m3_vl": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
    "qwen4_exp": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    "gemma4": TOWER | {"num_hidden_layers": 1, "position_embedding_size": 16},
}
# Experts are square unless a case narrows them.
CASES = {
    "deepseek": ("deepseek_v3", DEEPSEEK),
    "deepseek fused, no query rank, every group": (
        "deepseek_v3",
        DEEPSEEK | NARROW | {"q_lora_rank": None, "n_shared_experts": 2, "topk_group": 3},
    ),
    "deepseek with biases, all sparse": (
        "deepseek_v3",
        DEEPSEEK | {"attention_bias": True, "first_k_dense_replace": 0, "norm_topk_prob": False},
    ),
    "kimi wrapped": ("kimi_k25", KIMI | NARROW),
    "glm": ("glm4_moe", GLM | {"attention_bias": True, "use_qk_norm": True}),
    "glm fused": ("glm4_moe", GLM | NARROW | {"n_group": 1, "topk_group": 1}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gpt-oss oblong": ("gpt_oss", GPT_OSS | {"intermediate_size": 96, "rope_parameters": ROPE}),
    "qwen": ("qwen3_5_moe_text", QWEN | {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen wrapped, fused": ("qwen3_5_moe", QWEN | NARROW),
    "qwen yarn": ("qwen3_5_moe_text", QWEN | {"rope_parameters": QWEN["rope_parameters"] | YARN}),
    "gemma moe": ("gemma4_text", GEMMA_MOE),
    "gemma moe wrapped": ("gemma4", GEMMA_MOE | NARROW),
    "gemma sharing keys": ("gemma4_text", GEMMA_SHARING),
    "gemma untied, one head size": (
        "gemma4_text",
        GEMMA | {"tie_word_embeddings": False, "global_head_dim": 16},
    ),
}


def build(case, **changes):
    model_type, own = CASES[case]
    return random_model(model_type, SIZES | own | changes)


def random_model(model_type, settings, spread=0.1):
    settings = copy.deepcopy(settings)
    maker = transformers.AutoModelForCausalLM
    if model_type in TOWERS:
        maker = transformers.AutoModelForImageTextToText
        settings = {
            "text_config": settings,
            "vision_config": dict(TOWERS[model_type]),
            "tie_word_embeddings": model_type == "gemma4",
        }
    torch.manual_seed(0)
    model = maker.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for name, tensor in model.state_dict().items():  # Some weights are buffers.
        if tensor.is_floating_point():
            tensor.normal_(*((1, 0.3) if "norm" in name or "scal" in name else (0, spread)))
        if "gemma" in model_type and "q_norm" in name:
            tensor.mul_(0.125)  # Gemma does not scale its attention scores.
    return model.eval()


def saved(folder, tokenizer_folder, case, dtype=torch.float32, **changes):
    """A float32 model, and the folder that holds its weights in `dtype`."""
    return store(build(case, **changes), folder, tokenizer_folder, dtype, "fused" in case)


def store(model, folder, tokenizer_folder, dtype, fused):
    stored = copy.deepcopy(model).to(dtype)
    stored.save_pretrained(folder, save_original_format=not fused, max_shard_size="1MB")
    model.load_state_dict(stored.state_dict())
    for file in tokenizer_folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    return model, folder


def as_published(config):
    """The spellings of the models' own repositories, which transformers 5 no longer writes."""
    text = config.get("text_config", config)
    text["torch_dtype"] = config.pop("dtype")
    if text["model_type"] == "gemma4_text":
        wide = text.pop("per_layer_config")["1"]
        text["global_head_dim"] = wide["head_dim"]
        text["num_global_key_value_heads"] = wide.get("num_key_value_heads")
    elif text["model_type"] == "qwen3_5_moe_text":
        del text["layer_types"]
        text.update(full_attention_interval=2, mlp_only_layers=[], mtp_num_hidden_layers=1)
    else:
        rope = text.pop("rope_parameters")
        text["rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            text["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        text["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        if text["model_type"] == "deepseek_v3":
            rope["type"] = rope.pop("rope_type")
            for key in ("head_dim", "qk_head_dim", "rope_interleave"):
                del text[key]
            text.update(topk_method="noaux_tc", scoring_func="sigmoid", moe_layer_freq=1)
        if text is not config:
            text["model_type"] = "kimi_k2"


def with_published_names(tensors):
    for name in [name for name in tensors if name.startswith("language_model.model.blocks.")]:
        tensors[name.replace(".blocks.", ".layers.")] = tensors.pop(name)
