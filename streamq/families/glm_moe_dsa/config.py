"""From GLM-5.2 on, most layers have no indexer, and attend to what an earlier layer's picked."""

from typing import Any

from streamq.families.deepseek_v32 import config as deepseek_v32
from streamq.models.config import layer_count, per_layer
from streamq.models.family import ModelConfig, bad_setting

_OWN, _SHARED = "full", "shared"


class Logic(deepseek_v32.Logic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        values.setdefault("q_lora_rank", 2048)
        super().respell(values, path)
        kinds = indexer_types(values, path)
        if kinds[0] != _OWN:
            raise bad_setting(path, "indexer_types", kinds, f"a list that begins with {_OWN}")
        values["indexer_types"] = kinds

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        kinds = config.values["indexer_types"]
        is_shared = layer is not None and kinds[layer : layer + 1] == [_SHARED]
        return super().derived(config, layer) | {"indexed": not is_shared}

    def nearest_in_mlx_lm(self, config: ModelConfig) -> tuple[dict[str, Any], str] | None:
        """mlx-lm builds an indexer in every layer, but skips one that may pick every token."""
        if _SHARED not in config.values["indexer_types"]:
            return None
        changes = {
            "indexer_types": [_OWN] * config.layers,
            "index_topk": config.count("max_position_embeddings"),
        }
        return changes, (
            "cannot share an indexer between layers (indexer_types), so this output attends to "
            f"every token, and its results differ from the source's beyond "
            f"{config.count('index_topk'):,} tokens"
        )


def indexer_types(values: dict[str, Any], path: str) -> list[str]:
    if stated := per_layer(values, path, "indexer_types", (_OWN, _SHARED)):
        return stated
    layers = layer_count(values, path)
    if (pattern := values.get("index_topk_pattern")) is not None:
        words = {"F": _OWN, "S": _SHARED}
        listed = [words.get(each) for each in pattern] if isinstance(pattern, str) else pattern
        key, spelled = "index_topk_pattern", values | {"index_topk_pattern": listed}
        return per_layer(spelled, path, key, (_OWN, _SHARED)) or []
    period, offset = values.get("index_topk_freq") or 1, values.get("index_skip_topk_offset", 2)
    if type(period) is not int or type(offset) is not int:
        raise bad_setting(path, "index_topk_freq", period, "a whole number, as must its offset")
    return [_SHARED if max(n - offset + 1, 0) % max(period, 1) else _OWN for n in range(layers)]
