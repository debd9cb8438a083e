"""A tiny model of each family that transformers loads, for compressed-tensors and auto-round."""

import copy

from compressed_oracle import tiny
from oracles import transformers
from recipe_families import CONFIGS
from support.config_spellings import as_version_4
from support.files import edit_json
from tiny_moe_models import DEEPSEEK, GEMMA_MOE, GLM, QWEN, YARN

# Every expert is routed. Where there is a choice, rounding can tip a token to another expert, which
# alone moves that token's logits by half.
_EVERY = {"num_experts_per_tok": 4, "moe_intermediate_size": 128}
_LOCAL = _EVERY | {"num_local_experts": 4, "intermediate_size": 128}
_ROUTED = _EVERY | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_SETTINGS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": _EVERY | {"num_experts": 4},
    "mixtral": _LOCAL,
    "granitemoe": _LOCAL,
    "gpt_oss": _LOCAL,
    "deepseek_v3": DEEPSEEK | _ROUTED | {"head_dim": 16},
    "glm4_moe": GLM | _ROUTED,
    "qwen3_5_moe_text": QWEN | _EVERY | {"num_experts": 4},
    "gemma4_text": GEMMA_MOE | _EVERY | {"num_experts": 4, "top_k_experts": 4},
    "nemotron_h": CONFIGS["nemotron_h"](4)
    | _ROUTED
    | {"num_hidden_layers": 4, "num_nextn_predict_layers": 0},
    "deepseek_v4": CONFIGS["deepseek_v4"](4) | _ROUTED | {"num_key_value_heads": 1},
}
CASES = (*_SETTINGS, "saved by version 4", "nested")


def saved(folder, case):
    if case == "nested":
        return with_vision_tower(folder)
    if case == "saved by version 4":
        tiny(folder, "qwen3_moe", rope_parameters=dict(YARN), **_SETTINGS["qwen3_moe"])
        edit_json(folder / "config.json", as_version_4)
        return folder
    return tiny(folder, case, **copy.deepcopy(_SETTINGS[case]))


def with_vision_tower(folder):
    text = transformers.AutoConfig.from_pretrained(tiny(folder / "text", "gemma3_text"))
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    vision = {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4, **sizes}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).bfloat16().save_pretrained(folder / "vlm")
    return folder / "vlm"
