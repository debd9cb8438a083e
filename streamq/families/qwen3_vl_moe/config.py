from typing import Any

from streamq.families.qwen3_moe import config as qwen3_moe
from streamq.families.qwen3_vl import config as qwen3_vl


class Logic(qwen3_vl.Logic, qwen3_moe.Logic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        super().respell(values, path)
        values["norm_topk_prob"] = True  # transformers always does, whatever this says.
