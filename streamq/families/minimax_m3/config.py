from typing import Any

from streamq.families.minimax_m2 import config as minimax_m2
from streamq.models.config import FULL, as_wrapper, layer_count, per_layer
from streamq.models.family import ModelConfig, bad_setting

_INDEXED = "indexed_attention"
_MAKERS_KEYS = {
    "sparse_block_size": "index_block_size",
    "sparse_index_dim": "index_head_dim",
    "sparse_local_block": "index_local_blocks",
    "sparse_num_index_heads": "index_n_heads",
    "sparse_topk_blocks": "index_topk_blocks",
}


class Logic(minimax_m2.Logic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        """Into transformers' keys, which mlx-lm also reads."""
        super().respell(values, path)
        values["hidden_act"] = "silu"  # Every runtime has the family's own, whatever this says.
        layers, sparse = layer_count(values, path), values.get("sparse_attention_config") or {}
        if not isinstance(sparse, dict):
            raise bad_setting(path, "sparse_attention_config", sparse, "an object")
        values |= {
            ours: sparse[theirs] for theirs, ours in _MAKERS_KEYS.items() if theirs in sparse
        }
        indexed = per_layer(values | sparse, path, "sparse_attention_freq", (0, 1)) or [0] * layers
        values["layer_types"] = per_layer(
            values, path, "layer_types", (FULL, _INDEXED, "minimax_m3_sparse")
        ) or [_INDEXED if own else FULL for own in indexed]
        values["mlp_layer_types"] = per_layer(
            values, path, "mlp_layer_types", ("dense", "sparse")
        ) or [
            "sparse" if own else "dense"
            for own in per_layer(values, path, "moe_layer_freq", (0, 1)) or [1] * layers
        ]

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        if layer is None:
            return {}
        return {
            "indexed": config.values["layer_types"][layer] != FULL,
            "sparse": config.values["mlp_layer_types"][layer] == "sparse",
        }

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        text = values | {"model_type": "minimax_m3_vl_text", "hidden_act": "swigluoai"}
        return as_wrapper("minimax_m3_vl", text)
