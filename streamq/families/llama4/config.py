from typing import Any

from streamq.models.config import as_wrapper, layer_count, per_layer
from streamq.models.family import FamilyLogic, ModelConfig, bad_setting, beyond_mlx

ROPE_PERIOD = 4  # Both runtimes take the last layer of each for one without a rope.


class Logic(FamilyLogic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        if not values.get("no_rope_layers"):  # Despite its name, 1 is for a layer with a rope.
            period = _period(values, path, "no_rope_layer_interval", ROPE_PERIOD)
            values["no_rope_layers"] = roped_layers(layer_count(values, path), period)
        values["no_rope_layers"] = per_layer(values, path, "no_rope_layers", (0, 1))
        values["attn_temperature_tuning"] = bool(values.get("attn_temperature_tuning", True))
        step = _period(values, path, "interleave_moe_layer_step", 1)
        usual = [*range(step - 1, layer_count(values, path), step)]
        if values.get("moe_layers") not in (None, usual):
            wanted = "those that interleave_moe_layer_step gives"
            raise bad_setting(path, "moe_layers", values["moe_layers"], wanted)

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        step = config.count("interleave_moe_layer_step")
        return {} if layer is None else {"sparse": (layer + 1) % step == 0}

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        if values["no_rope_layers"] != roped_layers(values["num_hidden_layers"], ROPE_PERIOD):
            raise beyond_mlx("llama4", "no_rope_layers other than every fourth")
        return as_wrapper("llama4", values | {"model_type": "llama4_text"})


def roped_layers(layers: int, period: int) -> list[int]:
    return [int(number % period != 0) for number in range(1, layers + 1)]


def _period(values: dict[str, Any], path: str, key: str, usual: int) -> int:
    if type(period := values.get(key, usual)) is not int or period < 1:
        raise bad_setting(path, key, period, "a positive whole number")
    return period
