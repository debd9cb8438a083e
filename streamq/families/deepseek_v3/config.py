from typing import Any

from streamq.families.parts.sigmoid_routing import SigmoidRouting
from streamq.models.family import ModelConfig, View, beyond_mlx

_MOST_MLX_LAYERS = 61  # mlx-lm discards the next one, whatever the config says.


class Logic(SigmoidRouting):
    def respell(self, values: dict[str, Any], path: str) -> None:
        super().respell(values, path)
        values["q_lora_rank"] = values.get("q_lora_rank", 1536) or None
        values["rope_interleave"] = bool(values.get("rope_interleave", True))
        # transformers sizes its rotary table by head_dim.
        values["head_dim"] = values.setdefault("qk_rope_head_dim", 64)

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        rope = config.count("qk_rope_head_dim")
        derived = super().derived(config, layer) | {
            "query_head_dim": config.count("qk_nope_head_dim") + rope,
            "latent_and_rope_dim": config.count("kv_lora_rank") + rope,
            "query_bias": config.values["attention_bias"] and config.values["q_lora_rank"],
        }
        if layer is not None and layer % config.count("moe_layer_freq"):
            derived["sparse"] = False
        return derived

    def view(self, name: str, config: ModelConfig) -> View:
        """kv_b_proj has each head's key rows, then its value rows. The keys' are transposed."""
        keys, rank = config.count("qk_nope_head_dim"), config.count("kv_lora_rank")
        rows = keys + config.count("v_head_dim")
        stored = (config.count("num_attention_heads") * rows, rank)
        if name == "keys":
            return View(stored, 0, (rows * rank, 1, rank))
        return View(stored, keys * rank, (rows * rank, rank, 1))

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        if values["num_hidden_layers"] > _MOST_MLX_LAYERS:
            raise beyond_mlx("deepseek_v3", f"more than {_MOST_MLX_LAYERS} layers")
        # mlx-lm runs kimi_k2 as this, but its tokenizer loader can fail on that name.
        return super().mlx_config(values) | {"model_type": "deepseek_v3"}
