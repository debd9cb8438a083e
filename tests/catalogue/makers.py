"""For each model type, how its maker lays out a checkpoint beyond what config.json says."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from support.tokenizer_files import write_byte_bpe, write_gemma4, write_sentencepiece

from catalogue import decoders, towers

USUAL_SHARDS = "model-{number:05}-of-{count:05}.safetensors"


@dataclass(frozen=True)
class Layout:
    decoder: Callable
    tokenizer: Callable
    layers: int = 2  # The fewest that show every kind of layer.
    prefix: str = "model."
    head: str = "lm_head"
    shards: str = USUAL_SHARDS
    tower: Callable | None = None
    # What transformers assumes where the maker's config is silent.
    defaults: dict = field(default_factory=dict)
    tower_defaults: dict = field(default_factory=dict)


def _bpe(kind):
    return partial(write_byte_bpe, kind=kind)


_NESTED = {"prefix": "model.language_model."}
_WRAPPED = {"prefix": "language_model.model.", "head": "language_model.lm_head"}
_QWEN3 = Layout(decoders.qwen3, _bpe("qwen2"))
_QWEN3_VL = replace(_QWEN3, tower=towers.qwen, **_NESTED)
_QWEN3_5 = Layout(
    decoders.qwen3_5,
    _bpe("qwen35"),
    layers=4,
    shards="model.safetensors-{number:05}-of-{count:05}.safetensors",
    tower=towers.qwen,
    **_NESTED,
)
_DEEPSEEK = Layout(
    decoders.deepseek_v3,
    _bpe("deepseek-v3"),
    layers=4,
    shards="model-{number:05}-of-{count:06}.safetensors",
)
_KIMI = replace(_DEEPSEEK, tokenizer=_bpe("kimi-k2"), layers=3)
_GEMMA4 = Layout(decoders.gemma4, write_gemma4, layers=6, tower=towers.gemma4, **_NESTED)
_STEP = Layout(decoders.step3p5, _bpe("deepseek-v3"), 5, shards="model-{number:05}.safetensors")

LAYOUTS = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "deepseek_v4": Layout(decoders.deepseek_v4, _bpe("deepseek-v3"), 4, prefix="", head="head"),
    "gemma3": Layout(
        decoders.gemma3,
        write_gemma4,
        layers=6,
        tower=towers.gemma3,
        defaults={
            "vocab_size": 262208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "tie_word_embeddings": True,
        },
        **_WRAPPED,
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": replace(
        _GEMMA4,
        tower=towers.gemma4_unified,
        tower_defaults={"mm_embed_dim": 3840, "mm_posemb_size": 1120, "output_proj_dims": 3840},
    ),
    "glm4_moe": Layout(decoders.deepseek_v3, _bpe("glm4"), layers=3),
    "glm_moe_dsa": Layout(decoders.deepseek_v3, _bpe("glm4"), layers=7),
    "gpt_oss": Layout(
        decoders.gpt_oss, _bpe("gpt-4o"), shards="model-{index:05}-of-{last:05}.safetensors"
    ),
    "kimi_k2": replace(_KIMI, shards="model-{number}-of-{count}.safetensors"),
    "kimi_k25": replace(
        _KIMI,
        tower=towers.kimi,
        # transformers reads these, and not the maker's keys for the same sizes.
        tower_defaults={
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
        },
        **_WRAPPED,
    ),
    "kimi_k3": replace(_KIMI, decoder=decoders.kimi_k3, layers=4, tower=towers.kimi, **_WRAPPED),
    "llama": Layout(decoders.llama, _bpe("llama-bpe")),
    "llama4": Layout(
        decoders.llama4,
        _bpe("gpt-4o"),
        layers=4,
        tower=towers.llama4,
        tower_defaults={
            "hidden_size": 768,
            "intermediate_size": 5632,
            "num_hidden_layers": 34,
            "num_attention_heads": 16,
            "image_size": 448,
            "patch_size": 14,
            "projector_input_dim": 4096,
            "projector_output_dim": 4096,
            "vision_output_dim": 7680,
        },
        **_WRAPPED,
    ),
    "mimo_v2_flash": Layout(decoders.mimo_v2_flash, _bpe("qwen2"), layers=3),
    "minimax_m2": Layout(
        decoders.minimax_m2, _bpe("gpt-4o"), shards="model-{index:05}-of-{beyond:05}.safetensors"
    ),
    "minimax_m3_vl": Layout(
        decoders.minimax_m3,
        _bpe("gpt-4o"),
        layers=4,
        tower=towers.minimax_m3,
        tower_defaults={
            "hidden_size": 1280,
            "intermediate_size": 5120,
            "num_hidden_layers": 32,
            "num_attention_heads": 16,
            "patch_size": 14,
        },
        **_WRAPPED,
    ),
    "mistral": Layout(decoders.llama, _bpe("tekken")),
    "mistral3": Layout(
        decoders.llama,
        _bpe("tekken"),
        tower=towers.pixtral,
        tower_defaults={
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_hidden_layers": 24,
            "num_attention_heads": 16,
            "patch_size": 16,
            "hidden_act": "silu",
        },
        **_WRAPPED,
    ),
    "mixtral": Layout(
        decoders.llama, partial(write_sentencepiece, files=("tokenizer.model", "tokenizer.json"))
    ),
    "nemotron_h": Layout(decoders.nemotron_h, _bpe("tekken"), layers=8, prefix="backbone."),
    "qwen3": _QWEN3,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_moe": _QWEN3,
    "qwen3_next": Layout(decoders.qwen3_5, _bpe("qwen2"), layers=4),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "step3p5": _STEP,
    "step3p7": _STEP,
}
