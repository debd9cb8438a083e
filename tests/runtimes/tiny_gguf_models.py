"""Tiny models of each family that the GGUF target writes, with tokenizers that llama.cpp loads."""

from oracles import torch
from support.tokenizer_files import write_byte_bpe, write_gemma4
from tiny_moe_models import (
    DEEPSEEK,
    GEMMA,
    GEMMA_MOE,
    GEMMA_SHARING,
    GPT_OSS,
    KIMI,
    ROPE,
    SIZES,
    YARN,
    random_model,
    store,
)

VOCABULARY = 512
WIDE = {"hidden_size": 256}  # The narrowest rows that K-quants hold.
DENSE = {"intermediate_size": 96, "rope_parameters": ROPE}
LINEAR = ROPE | {"rope_type": "linear", "factor": 3.0}
LLAMA3 = ROPE | {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
BIASES = {"attention_bias": True, "mlp_bias": True}
TIED = {"tie_word_embeddings": True}
EXPERTS = DENSE | {"num_local_experts": 12}
QWEN_MOE = DENSE | {"num_experts": 12, "moe_intermediate_size": 32, "norm_topk_prob": True}
GRANITE = EXPERTS | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
GEMMA_ROPES = {
    "sliding_attention": ROPE,
    "full_attention": LINEAR | {"rope_type": "proportional", "partial_rotary_factor": 0.5},
}
SLIDING, FULL = GEMMA["layer_types"]


def _rope(rope, **changes):
    return {"rope_parameters": rope | changes}


# One for each family, which gets both checks.
FAMILIES = {
    "llama": ("llama", DENSE | WIDE | BIASES | _rope(LLAMA3) | {"head_dim": 32}),
    "qwen2": ("qwen2", DENSE | WIDE | _rope(YARN)),
    "qwen3": ("qwen3", DENSE | WIDE | TIED | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", QWEN_MOE | WIDE),
    "mixtral": ("mixtral", EXPERTS | WIDE),
    "granitemoe": ("granitemoe", GRANITE | WIDE | TIED),
    "deepseek": ("deepseek_v3", DEEPSEEK | WIDE),
    "gemma4": ("gemma4_text", GEMMA_MOE | WIDE),
    "gpt-oss": ("gpt_oss", GPT_OSS | WIDE),
}
SQUARE = {"intermediate_size": 64, "moe_intermediate_size": 64}
VARIANTS = {
    "llama tied, linear": ("llama", DENSE | TIED | _rope(LINEAR)),
    "llama yarn with a magnitude": ("llama", DENSE | _rope(YARN, attention_factor=1.5)),
    "qwen3_moe square, fused": ("qwen3_moe", QWEN_MOE | SQUARE | _rope(LINEAR)),
    "mixtral square, fused": ("mixtral", EXPERTS | SQUARE | {"head_dim": 32}),
    "granitemoe square, biases": ("granitemoe", GRANITE | SQUARE | BIASES | _rope(LLAMA3)),
    "deepseek fused, no query rank, every group, bare yarn": (
        "deepseek_v3",
        DEEPSEEK | _rope(YARN) | {"q_lora_rank": None, "n_shared_experts": 2, "topk_group": 3},
    ),
    "deepseek tied, all sparse, two mscales": (
        "deepseek_v3",
        DEEPSEEK
        | TIED
        | _rope(YARN, mscale=1.4, mscale_all_dim=0.7)
        | {"first_k_dense_replace": 0, "norm_topk_prob": False},
    ),
    "kimi wrapped": ("kimi_k25", KIMI | _rope(YARN, attention_factor=1.0)),
    "gemma4 wrapped, square": ("gemma4", GEMMA_MOE | {"rope_parameters": GEMMA_ROPES}),
    "gemma4 untied, sharing keys": (
        "gemma4_text",
        GEMMA_SHARING | {"vocab_size_per_layer_input": VOCABULARY, "tie_word_embeddings": False},
    ),
    "gpt-oss square, period 3": (
        "gpt_oss",
        GPT_OSS | _rope(ROPE) | {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]},
    ),
}


def write_tokenizers(folder):
    write_byte_bpe(folder / "bytes", vocab_size=VOCABULARY)
    write_gemma4(folder / "gemma", vocab_size=VOCABULARY)
    return folder


def saved(folder, tokenizers, case, dtype=torch.float32, **changes):
    """A float32 model, and the folder that holds its weights in `dtype`."""
    model_type, own = (FAMILIES | VARIANTS)[case]
    is_gemma = "gemma" in model_type
    ids = {"bos_token_id": 2 * is_gemma, "eos_token_id": 1, "vocab_size": VOCABULARY}
    settings = SIZES | ids | own | changes
    model = random_model(model_type, settings, spread=0.8 / settings["hidden_size"] ** 0.5)
    tokenizer = tokenizers / ("gemma" if is_gemma else "bytes")
    return store(model, folder, tokenizer, dtype, "fused" in case)
