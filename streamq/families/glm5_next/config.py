from typing import Any

from streamq.families.deepseek_v32 import config as deepseek_v32
from streamq.families.glm_moe_dsa.config import indexer_types
from streamq.families.parts.delta_attention import LOWER_BOUND, lift_mixer_settings
from streamq.families.parts.sigmoid_routing import SigmoidRouting
from streamq.models.config import FULL, LINEAR, as_wrapper, layer_count, layer_type, per_layer
from streamq.models.family import ModelConfig, bad_setting

_INDEXED = "deepseek_sparse_attention"  # The one of its three names that mlx-vlm knows.


class Logic(deepseek_v32.Logic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        if rope := values.setdefault("qk_rope_head_dim", 0):
            raise bad_setting(path, "qk_rope_head_dim", rope, "0")
        super().respell(values, path)
        values["head_dim"] = values.get("qk_nope_head_dim") or 256
        values.setdefault(LOWER_BOUND, -5.0)
        mixer = lift_mixer_settings(values, path)
        if mixer and mixer.get("safe_gate", True) and values[LOWER_BOUND] is None:
            values[LOWER_BOUND] = -5.0
        usual = [LINEAR if n % 4 < 3 else FULL for n in range(layer_count(values, path))]
        kinds = per_layer(
            values, path, "layer_types", (LINEAR, FULL, _INDEXED, "indexed_attention")
        )
        values["layer_types"] = [own if own == LINEAR else _INDEXED for own in kinds or usual]
        values["indexer_types"] = indexer_types(values, path)

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        values, ways = config.values, config.count("hc_mult")
        recurrent = layer_type(values, layer) == LINEAR
        shares = layer is not None and values["indexer_types"][layer : layer + 1] == ["shared"]
        return SigmoidRouting.derived(self, config, layer) | {
            "recurrent": recurrent,
            "indexed": not (recurrent or shares),
            "query_head_dim": config.count("qk_nope_head_dim"),
            "latent_and_rope_dim": config.count("kv_lora_rank"),
            "query_bias": values["attention_bias"],
            "hc_mixes": (2 + ways) * ways,
        }

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        text = values | {"model_type": "glm5_next_text", "head_dim": 0}
        return as_wrapper("glm5_next", text)
