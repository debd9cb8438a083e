"""Makes a published config tiny. A key that the language model's config leaves out stays out."""

import copy

# The most that each may be. Heads keep their size, since runtimes' kernels depend on it.
_TEXT = {
    512: "vocab_size vocab_size_per_layer_input",
    384: "intermediate_size_mlp dense_intermediate_size",
    256: "hidden_size intermediate_size moe_shared_expert_intermediate_size",
    128: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "share_expert_dim moe_latent_size routed_expert_hidden_size q_lora_rank o_lora_rank",
    96: "index_topk",  # Rounding changes which tokens an indexer picks, so most need none.
    32: "attention_chunk_size",
    16: "sliding_window sliding_window_size",
    8: "num_experts n_routed_experts num_local_experts moe_num_experts mamba_num_heads",
    4: "num_attention_heads swa_num_attention_heads linear_num_value_heads num_heads index_n_heads",
    2: "num_key_value_heads swa_num_key_value_heads num_attention_groups linear_num_key_heads "
    "num_experts_per_tok num_experts_per_token experts_per_token top_k_experts moe_top_k "
    "o_groups n_groups n_group",
    1: "num_global_key_value_heads topk_group",
}
_TOWER = {
    256: "intermediate_size vt_intermediate_size",
    128: "hidden_size vt_hidden_size mm_hidden_size qkv_hidden_size mm_embed_dim output_proj_dims "
    "projector_input_dim projector_output_dim vision_output_dim",
    64: "head_dim global_head_dim position_embedding_size mm_posemb_size num_position_embeddings",
    2: "num_heads num_attention_heads num_key_value_heads vt_num_attention_heads",
    3: "depth num_hidden_layers vt_num_hidden_layers",
}
_TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
_TRAINED_CONTEXT = 128  # Short enough that the scaling of rope shows in a short prompt.


def shrunk(config, layout):
    config = copy.deepcopy(config)
    text = config.get("text_config", config)
    _keep_layers(text, layout.layers)
    for level in (text, text.get("linear_attn_config", {})):
        _limit(level, _TEXT)
    if "vocab_size" not in text:
        text["hidden_size"] = 128  # Its embedding keeps every row.
    if "kv_lora_rank" in text:
        text["num_key_value_heads"] = text["num_attention_heads"]
    if "attention_other_setting" in text:
        text["attention_other_setting"] |= {"num_attention_heads": 6, "num_attention_groups": 2}
    if text.get("model_type") == "step3p7" and "num_experts" in text:
        text["moe_num_experts"] = text["num_experts"]  # Runtimes read only this, or take 288.
    if "hybrid_layer_pattern" in text:
        text |= {"num_key_value_heads": 1, "attention_chunk_size": text["sliding_window"]}
    if text.get("model_type") == "qwen3_vl_moe_text":
        # transformers tells which way its experts lie by their shapes, so none may be square.
        text["moe_intermediate_size"] = 384
    if config["model_type"] == "minimax_m3_vl":  # As published, every expert has one width.
        text["shared_intermediate_size"] = text["intermediate_size"]
        text["sparse_attention_config"]["sparse_num_index_heads"] = text["num_key_value_heads"]
    if text.get("model_type") == "llama4_text":
        text["attention_chunk_size"] = 8192  # llama.cpp has no other.
    _shorten_context(text)
    for level in (config, text):
        level |= {key: own for key, own in _TOKEN_IDS.items() if level.get(key) is not None}
    if layout.tower:
        _shrink_tower(config, layout)
    return config


def _limit(values, limits):
    for limit, keys in limits.items():
        values |= {key: min(values[key], limit) for key in keys.split() if values.get(key)}


def _keep_layers(text, count):
    """Lists with an entry for each layer keep those of the prediction layers too."""
    layers = text.get("num_hidden_layers") or len(text["layers_block_type"])
    kept = [*range(count)]
    if "swiglu_limits" in text:  # Only its last two layers have limits.
        kept[-2:] = layers - 2, layers - 1
        sparse = text["moe_layers_enum"].split(",")
        text["moe_layers_enum"] = ",".join(str(n) for n in range(count) if str(kept[n]) in sparse)
    for level in (text, text.get("sparse_attention_config", {})):
        for key, value in level.items():
            if isinstance(value, list) and len(value) >= layers:
                level[key] = [value[number] for number in kept] + value[layers:]
    if "hybrid_override_pattern" in text:
        text["hybrid_override_pattern"] = text["hybrid_override_pattern"][:count]
    if delta := text.get("linear_attn_config"):
        for key in ("kda_layers", "full_attn_layers"):
            delta[key] = [number for number in delta[key] if number <= count]
    if "num_hidden_layers" in text:
        text["num_hidden_layers"] = count


def _shorten_context(text):
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if trained := rope.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = _TRAINED_CONTEXT
        text["max_position_embeddings"] //= trained // _TRAINED_CONTEXT


def _shrink_tower(config, layout):
    tower = config["vision_config"] = layout.tower_defaults | config.get("vision_config", {})
    _limit(tower, _TOWER)
    width = config["text_config"]["hidden_size"]
    tower |= {key: width for key in ("out_hidden_size", "text_hidden_size") if key in tower}
    if tower.get("deepstack_visual_indexes"):
        tower["deepstack_visual_indexes"] = [0]
    if config["model_type"] == "minimax_m3_vl":
        config["projector_hidden_size"] = width
    if config["model_type"] == "gemma3":
        tower["image_size"] = 448
    if config["model_type"] == "kimi_k25":
        config["projection_hidden_size"] = tower["hidden_size"]
