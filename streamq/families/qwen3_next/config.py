from typing import Any

from streamq.families.parts.linear_attention import LinearAttention, attention_interval
from streamq.models.family import ModelConfig, bad_setting


class Logic(LinearAttention):
    def respell(self, values: dict[str, Any], path: str) -> None:
        super().respell(values, path)
        for key, usual in {"decoder_sparse_step": 1, "mlp_only_layers": []}.items():
            if values.get(key) not in (None, usual):
                raise bad_setting(path, key, values[key], f"{usual}, for experts in every layer")

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        derived = super().derived(config, layer)
        gates = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
        return derived | {"mixer_rows": derived["conv_channels"] + gates}

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"full_attention_interval": attention_interval("qwen3_next", values)}
