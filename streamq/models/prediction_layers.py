"""Keeps a config true to the multi-token prediction layers that an output holds."""

from typing import Any

from streamq.models.weights import Model

_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def has_prediction_layers(model: Model) -> bool:
    assert model.config
    layers = model.config.layers
    return any((weight.layer or 0) >= layers for weight in model.weights)


def without_dropped_prediction(values: dict[str, Any], model: Model) -> dict[str, Any]:
    if has_prediction_layers(model):
        return values
    changes: dict[str, Any] = {key: 0 for key in _COUNTS if key in values}
    if isinstance(nested := values.get("text_config"), dict):
        changes["text_config"] = without_dropped_prediction(nested, model)
    return values | changes
