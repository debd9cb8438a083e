from typing import Any

from streamq.families.parts.linear_attention import LinearAttention, wrapped_for_mlx


class Logic(LinearAttention):
    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        return wrapped_for_mlx("qwen3_5", values)
