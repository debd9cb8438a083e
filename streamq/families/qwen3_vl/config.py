from typing import Any

from streamq.models.family import FamilyLogic


class Logic(FamilyLogic):
    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        """On text alone it computes what Qwen3 does, and mlx-lm has it under no other name."""
        return values | {"model_type": "qwen3_moe" if "num_experts" in values else "qwen3"}
