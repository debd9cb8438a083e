from typing import Any

from streamq.families.deepseek_v3 import config as deepseek_v3
from streamq.families.parts.delta_attention import MIXER, lift_mixer_settings
from streamq.models.config import as_wrapper
from streamq.models.family import ModelConfig, bad_setting, beyond_mlx


class Logic(deepseek_v3.Logic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        values["n_shared_experts"] = values.get("num_shared_experts") or 0
        values["norm_topk_prob"] = values.get("moe_renormalize", True)
        values.setdefault("q_lora_rank", None)
        super().respell(values, path)
        layers = lift_mixer_settings(values, path).get("kda_layers")
        if not isinstance(layers, list):
            raise bad_setting(path, f"kda_layers in {MIXER}", layers, "a list of layers")

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        recurrent = layer is not None and layer + 1 in config.values[MIXER]["kda_layers"]
        return super().derived(config, layer) | {"recurrent": recurrent, "attends": not recurrent}

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        if not values[MIXER].get("use_full_rank_gate"):
            raise beyond_mlx("kimi_k3", f"a g_proj, and no use_full_rank_gate in {MIXER}")
        return as_wrapper("kimi_k3", values)
