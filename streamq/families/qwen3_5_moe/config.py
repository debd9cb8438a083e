from typing import Any

from streamq.families.parts.linear_attention import LinearAttention, wrapped_for_mlx


class Logic(LinearAttention):
    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        # transformers always normalizes the scores, whatever the config says.
        return wrapped_for_mlx("qwen3_5_moe", values, norm_topk_prob=True)
