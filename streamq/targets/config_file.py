"""The output's config.json, which says nothing that was true only of the source."""

import json
import re
from dataclasses import replace
from typing import Any

from streamq.checkpoints.side_files import CONFIG
from streamq.models.roles import TOWER
from streamq.models.weights import Model
from streamq.targets.target import Files

_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_TOWERS = ("audio_config", "vision_config")


def without_source_path(values: dict[str, Any]) -> dict[str, Any]:
    """It is often a private path, and never this model's."""
    return {key: value for key, value in values.items() if key != "_name_or_path"}


def as_bfloat16(values: dict[str, Any]) -> dict[str, Any]:
    return values | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in values}


def with_config(files: Files, values: dict[str, Any]) -> Files:
    text = json.dumps(values, indent=2) + "\n"
    return replace(files, generated={**files.generated, CONFIG: text.encode()})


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
