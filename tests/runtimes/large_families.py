"""A tiny model of each of the newer families, as transformers makes and saves it."""

import json

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from tiny_gguf_models import VOCABULARY
from tiny_moe_models import ROPE, random_model, store

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "rope_parameters": ROPE,
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 64}
_ROUTED = _EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}
_LATENT = _ROUTED | {
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "index_n_heads": 2,
    "index_head_dim": 64,
    "index_topk": 128,
}
_SECTIONS = {"mrope_interleaved": True, "mrope_section": [6, 5, 5]}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5},
}
_KIMI_DELTA = {
    "num_heads": 4,
    "head_dim": 32,
    "short_conv_kernel_size": 4,
    "gate_lower_bound": -5.0,
}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 64}
# From a family to its model type and its settings.
CASES = {
    "deepseek_v32": ("deepseek_v32", _LATENT),
    "gemma3": (
        "gemma3_text",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 20,
            "sliding_window": 128,
            "bos_token_id": 2,
            "rope_parameters": {
                "full_attention": ROPE,
                "sliding_attention": ROPE | {"rope_theta": 50.0},
            },
        },
    ),
    "glm4_moe": ("glm4_moe", _ROUTED | {"use_qk_norm": True, "attention_bias": True}),
    "glm5_next": (
        "glm5_next",
        _LATENT
        | {
            "qk_rope_head_dim": 0,
            "rope_parameters": None,
            "layer_types": ["linear_attention", "full_attention"],
            "mlp_layer_types": ["dense", "sparse"],
            "linear_attn_config": _KIMI_DELTA,
            "index_kpool": 4,
            "swiglu_limit": 1.5,
            "n_group": 1,
            "mla_use_nope": True,
            "mhc": True,
            "first_k_dense_replace": 1,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "indexer_rope_interleave": True,
            "index_kpool_compress": True,
            "moe_router_dtype": "float32",
        },
    ),
    "glm_moe_dsa": ("glm_moe_dsa", _LATENT | {"indexer_types": ["full", "shared"]}),
    "llama4": (
        "llama4_text",
        {
            "num_hidden_layers": 4,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 192,
            "num_local_experts": 4,
        },
    ),
    "minimax_m2": (
        "minimax_m2",
        _EXPERTS
        | {"num_local_experts": 8, "rope_parameters": ROPE | {"partial_rotary_factor": 0.5}},
    ),
    "minimax_m3": (
        "minimax_m3_vl",
        {
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "dense_intermediate_size": 192,
            "shared_intermediate_size": 128,
            "mlp_layer_types": ["dense", "sparse"],
            "layer_types": ["full_attention", "indexed_attention"],
            "index_n_heads": 2,
            "index_head_dim": 32,
            "index_block_size": 16,
            "rotary_dim": 16,
            "rope_parameters": ROPE | {"partial_rotary_factor": 0.5},
        },
    ),
    "ministral3": (
        "ministral3",
        {
            "rope_parameters": ROPE
            | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 128}
        },
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", _DELTA | _QWEN_EXPERTS),
    "qwen3_vl": ("qwen3_vl", {"rope_parameters": ROPE | _SECTIONS}),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        _EXPERTS
        | {"num_experts": 8, "moe_intermediate_size": 96, "rope_parameters": ROPE | _SECTIONS},
    ),
    "qwen4_exp": (
        "qwen4_exp",
        _DELTA
        | _QWEN_EXPERTS
        | {
            "hc_lowrank": 32,
            "ple_layer_ids": [1],
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 200,
            "split_ngram_parts": 4,
            "indexer_n_heads": 2,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 32,
            "indexer_budget": 128,
            "indexer_compress_ratio": 4,
            "output_gate_type": "sigmoid",
        },
    ),
}


def made(family, **changes):
    model_type, own = CASES[family]
    settings = _SIZES | own | changes
    if family == "qwen4_exp":  # llama.cpp has no other width for the n-grams' rows together.
        settings |= {
            "hidden_size": (size := max(128, settings["hidden_size"])),
            "ple_embed_dim": size,
        }
    return random_model(model_type, settings, spread=0.8 / settings["hidden_size"] ** 0.5)


def saved(folder, tokenizers, family, model=None, dtype=torch.float32):
    tokenizer = tokenizers / ("gemma" if "gemma" in family else "bytes")
    return store(model or made(family), folder, tokenizer, dtype, fused=False)


def as_published(folder):
    """glm5_next or qwen4_exp with its maker's keys, and a prediction layer like its last one."""
    last, random = "model.language_model.layers.1.", np.random.default_rng(0)
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    config = json.loads((folder / "config.json").read_text())
    text, size = config["text_config"], config["text_config"]["hidden_size"]
    if config["model_type"] == "glm5_next":
        text["num_nextn_predict_layers"] = 1
        layer = "model.language_model.layers.2."
        shapes = {f"{layer}{own}.weight": (size,) for own in ("enorm", "hnorm", "shared_head.norm")}
        shapes[f"{layer}eh_proj.weight"] = (size, 2 * size)
    else:
        text |= {"mtp_num_hidden_layers": 1, "layer_types": _DELTA["layer_types"]}
        layer = "mtp.layers.0."
        shapes = {f"mtp.fc_{own}.weight": (size, size) for own in ("embedding", "hidden")}
        shapes["mtp.pre_fc_norm_embedding.weight"] = (size,)
        shapes["mtp.pre_fc_norm_hidden.weight"] = (text["hc_count"] * size,)
        for name, own in tensors.items():
            if "hyper_connection_mixer" in name:
                shapes[name.replace("model.language_model.", "mtp.")] = own.shape
    for name, own in tensors.items():
        if name.startswith(last) and not name.startswith(f"{last}hc_"):
            shapes[name.replace(last, layer)] = own.shape
    tensors |= {name: random.standard_normal(own, np.float32) for name, own in shapes.items()}
    for file in folder.glob("model*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
