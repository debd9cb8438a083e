"""Keeps a config true to the prediction layers and the towers that an output holds."""

import re
from typing import Any

from streamq.models.module_roles import TOWER
from streamq.models.weights import Model

_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_TOWERS = ("audio_config", "vision_config")


def has_prediction_layers(model: Model) -> bool:
    assert model.config
    layers = model.config.layers
    return any((weight.layer or 0) >= layers for weight in model.weights)


def without_dropped_parts(values: dict[str, Any], model: Model) -> dict[str, Any]:
    if any(re.match(TOWER, name) for name in model.dropped):
        values = {key: value for key, value in values.items() if key not in _TOWERS}
    return values if has_prediction_layers(model) else _without_prediction(values)


def _without_prediction(values: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {key: 0 for key in _COUNTS if key in values}
    if isinstance(nested := values.get("text_config"), dict):
        changes["text_config"] = _without_prediction(nested)
    return values | changes
