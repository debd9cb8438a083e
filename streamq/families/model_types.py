"""What transformers fills into a short config, by model type, and what mlx-lm would not.

scripts/write_model_types.py writes the table, whose keys are the fields of `ModelType`.
"""

import functools
from typing import Any

import msgspec

from streamq.families.registry import FOLDER
from streamq.models.config import read_config, text_model
from streamq.models.family import Family, ModelConfig, ModelType

TABLE = FOLDER / "model_types.json"


@functools.cache
def model_types() -> dict[str, ModelType]:
    return msgspec.json.decode(TABLE.read_bytes(), type=dict[str, ModelType])


def _named(name: object) -> ModelType:
    return model_types().get(str(name), ModelType())


def mlx_has(name: str) -> bool:
    return _named(name).in_mlx


def with_text_type(raw: dict[str, Any]) -> dict[str, Any]:
    """A wrapper's text_config need not say what it is."""
    nested, usual = raw.get("text_config"), _named(raw.get("model_type")).text_type
    if usual and isinstance(nested, dict) and nested.get("model_type") is None:
        return raw | {"text_config": nested | {"model_type": usual}}
    return raw


def model_type_in(raw: dict[str, Any]) -> ModelType:
    """Of the language model."""
    if raw.get("model_type") == "mistral" and "layer_types" in raw:
        return _named("ministral")  # As AutoConfig does.
    found = _named(text_model(raw).get("model_type"))
    return _named(found.text_type) if found.text_type else found


def config_in(raw: dict[str, Any], path: str, family: Family) -> ModelConfig:
    return read_config(raw, path, family, model_type_in(raw))
