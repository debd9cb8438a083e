"""Where the `sanitize` of an mlx-lm 0.32 model collides with generic rules.

Those that only drop tensors, stack experts as we do, or turn convolutions need no entry.
"""

from typing import NamedTuple


class Unquantized(NamedTuple):
    """Tensors that mlx-lm changes on loading, which it gets right only if they are plain."""

    pattern: str
    reason: str


_REFUSALS = {
    "mlx-lm shifts its norms and turns its convolutions only while its experts are unstacked": (
        "qwen3_next",
    ),
    "mlx-lm shifts its norms, and knows it only under its wrapper's config": (
        "qwen3_5_text",
        "prism_hadamard_qwen35",
    ),
    "mlx-lm multiplies its matrices by constants from the config": ("falcon_h1",),
    "mlx-lm transposes its matrices": ("gpt2",),
    "mlx-lm splits and transposes its experts": ("dbrx", "llama4", "qwen3_vl_moe"),
    "mlx-lm renames its routers, and may normalize its head or split its attention": (
        "bailing_hybrid",
        "bailing_moe",
        "bailing_moe_linear",
        "bailing_moe_v3",
    ),
    "mlx-lm stacks its experts under other names": ("Klear", "afmoe", "dots1"),
    "mlx-lm renames and rearranges much of it": (
        "deepseek_v41",
        "deepseek_v41_text",
        "kimi_k3",
        "kimi_linear",
        "longcat_flash_ngram",
        "minimax_m3_vl",
        "muse_spark",
    ),
}
REFUSED = {name: reason for reason, names in _REFUSALS.items() for name in names}

UNQUANTIZED = {
    **dict.fromkeys(
        (
            "deepseek_v32",
            "glm4_moe_lite",
            "glm_moe_dsa",
            "joyai_llm_flash",
            "longcat_flash",
            "mistral4",
        ),
        Unquantized(r"\.kv_b_proj\.", "splits them by head"),
    ),
    "baichuan_m1": Unquantized(r"^lm_head\.", "normalizes a head only if it is unquantized"),
    "hunyuan": Unquantized(r"\.(qkv|gate_and_up)_proj\.", "splits them under other names"),
    "laguna": Unquantized(r"\.mlp\.gate\.", "renames them without their scales"),
    "lfm2_moe": Unquantized(r"\.w[123]\.", "renames them without their scales"),
    "spark2_5": Unquantized(r"\.embed_tokens\.", "renames them without their scales"),
}
