from typing import Any

from streamq.families.deepseek_v3 import config as deepseek_v3
from streamq.families.parts.sigmoid_routing import SigmoidRouting
from streamq.models.config import per_layer, stated_prediction_layers
from streamq.models.family import ModelConfig, bad_setting


class Logic(deepseek_v3.Logic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        super().respell(values, path)
        if kinds := per_layer(values, path, "mlp_layer_types", ("dense", "sparse")):
            if kinds != sorted(kinds):
                raise bad_setting(path, "mlp_layer_types", kinds, "dense layers, then sparse ones")
            values["first_k_dense_replace"] = kinds.count("dense")

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        return super().derived(config, layer) | {"indexed": True}

    def prediction_layers(self, config: ModelConfig) -> int:
        return stated_prediction_layers(config)

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        return SigmoidRouting.mlx_config(self, values)
