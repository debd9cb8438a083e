from typing import Any

from streamq.models.config import (
    SLIDING,
    full_and_sliding_ropes,
    is_by_layer_type,
    layer_type,
    periodic_layer_types,
    regular_period,
    spell_out_layer_types,
)
from streamq.models.family import FamilyLogic, ModelConfig, bad_setting, beyond_mlx

_PERIOD = "sliding_window_pattern"


class Logic(FamilyLogic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        if type(period := values.get(_PERIOD, 6)) is not int or period < 1:
            raise bad_setting(path, _PERIOD, period, "a positive whole number")
        spell_out_layer_types(values, path, SLIDING, period)
        if is_by_layer_type(ropes := values.get("rope_parameters")):
            if (lifted := full_and_sliding_ropes(values, "rope_local_base_freq")) is None:
                raise bad_setting(path, "rope_parameters", ropes, "unscaled in the sliding layers")
            values |= lifted
            del values["rope_parameters"]

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        if layer_type(config.values, layer) != SLIDING:
            return {}
        return {"rope_theta": config.values["rope_local_base_freq"], "rope_scaling": None}

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        kinds = values["layer_types"]
        period = regular_period(kinds, SLIDING)
        if not period or kinds != periodic_layer_types(len(kinds), SLIDING, period):
            raise beyond_mlx("gemma3", "layer_types that have no regular full attention")
        return values | {"model_type": "gemma3_text", _PERIOD: period}
