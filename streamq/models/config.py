"""config.json in one spelling, whichever version of transformers saved it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from streamq.models.family import Family, WeightSpec
from streamq.models.respelling import bad_setting, is_by_layer_type, rope_kind

# Keys that a multimodal wrapper may hold on behalf of its text model.
_SHARED_KEYS = (
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "tie_word_embeddings",
    "torch_dtype",
    "vocab_size",
)
_LARGEST_COUNT = 2**40


@dataclass(frozen=True)
class ModelConfig:
    """Both spellings of each renamed key are present, and every default is filled in."""

    values: dict[str, Any]
    family: Family
    path: str
    _layers: dict[int | None, "ModelConfig"] = field(default_factory=dict, compare=False)

    def at(self, layer: int | None) -> "ModelConfig":
        """With the values that the family derives for a layer, or for the model outside them."""
        if layer not in self._layers:
            derived = {
                "sparse": bool(self.family.experts),
                **self.family.logic.derived(self, layer),
            }
            self._layers[layer] = ModelConfig(self.values | derived, self.family, self.path)
        return self._layers[layer]

    def count(self, key: str) -> int:
        value = int(key) if key.isdecimal() else self.values.get(key)
        if type(value) is not int or not 0 < value < _LARGEST_COUNT:
            raise bad_setting(self.path, key, value, "a positive whole number")
        return value

    def count_or_zero(self, key: str) -> int:
        value = self.values.get(key)
        if type(value) is not int or not 0 <= value < _LARGEST_COUNT:
            raise bad_setting(self.path, key, value, "a whole number, 0 or more")
        return value

    def shape_of(self, spec: WeightSpec, layer: int | None) -> tuple[int, ...]:
        count = self.at(layer).count
        return tuple(math.prod(map(count, size.split("*"))) for size in spec.shape)

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers")

    @property
    def experts(self) -> int:
        """A family that also has dense models derives `has_experts`."""
        if not self.family.experts or not self.at(None).values.get("has_experts", True):
            return 0
        return self.count(self.family.experts)

    def expected_weights(
        self, prediction_layers: int = 0
    ) -> Iterator[tuple[WeightSpec, int | None, int | None]]:
        """Each weight's spec, layer and expert, in the model's own order."""
        for layer in itertools.chain([None], range(self.layers + prediction_layers)):
            for spec in self.family.weights.values():
                if spec.per_layer == (layer is not None) and self.has_weight(spec, layer):
                    experts = range(self.experts) if spec.per_expert else [None]
                    yield from ((spec, layer, expert) for expert in experts)

    def has_weight(self, spec: WeightSpec, layer: int | None) -> bool:
        values = self.at(layer).values
        if spec.only_if and not values.get(spec.only_if):
            return False
        if spec.unless and values.get(spec.unless):
            return False
        return spec.layers in ("all", "sparse" if values["sparse"] else "dense")

    def name_of(self, template: str, layer: int | None, expert: int | None = None) -> str:
        family = self.family
        if family.prediction_prefix and layer is not None and layer >= self.layers:
            template = template.replace(family.layer_prefix, family.prediction_prefix, 1)
            layer -= self.layers
        return template.format(layer=layer, expert=expert)


def read_config(raw: dict[str, Any], path: str, family: Family) -> ModelConfig:
    values = text_model(raw)
    family.logic.respell(values, path)
    for other, ours in {"dtype": "torch_dtype", **family.aliases}.items():
        if values.get(ours) is None and other in values:
            values[ours] = values[other]
    _spell_out_rope(values, path)
    config = ModelConfig(values, family, path)
    if "num_key_value_heads" in values and values["num_key_value_heads"] is None:
        values["num_key_value_heads"] = config.count("num_attention_heads")
    for key, default in family.defaults.items():
        if values.get(key) is None:
            values[key] = default
        elif wanted := _wanted_instead(values[key], default):
            raise bad_setting(path, key, values[key], wanted)
    heads = config.count("num_attention_heads")
    values.setdefault("num_key_value_heads", heads)
    if values.get("head_dim") is None:
        values["head_dim"] = config.count("hidden_size") // heads
    _complete_yarn(config)
    return config


def _wanted_instead(value: object, default: object) -> str | None:
    """A runtime would take "false" for true, and fail on "1e-6" only once it computes."""
    if isinstance(default, bool):
        return None if value in (0, 1) else "true or false"
    if isinstance(default, int | float):
        each = value if value and isinstance(value, list) else [value]  # One for each layer.
        return None if all(map(_is_number, each)) else "a number"
    if isinstance(default, list):
        return None if isinstance(value, list) else "a list"
    return "a name" if isinstance(default, str) and not isinstance(value, str) else None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and value == value  # NaN is not equal to itself.


def text_model(raw: dict[str, Any]) -> dict[str, Any]:
    nested = raw.get("text_config")
    if not isinstance(nested, dict):
        return dict(raw)
    if nested.get("model_type") in (None, raw.get("model_type")):
        outer = {k: v for k, v in raw.items() if k not in ("text_config", "vision_config")}
    else:
        outer = {key: raw[key] for key in _SHARED_KEYS if key in raw}
    values = outer | {k: v for k, v in nested.items() if v is not None or k not in outer}
    if raw.get("eos_token_id") is not None:  # Only the wrapper's may list the end of a turn.
        values["eos_token_id"] = raw["eos_token_id"]
    return values


def _spell_out_rope(values: dict[str, Any], path: str) -> None:
    """Version 5 folds rope_theta and rope_scaling into rope_parameters; older readers miss it."""
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(values.get(key) or {}, dict):
            raise bad_setting(path, key, values[key], "an object")
    folded = values.get("rope_parameters") or {}
    if is_by_layer_type(folded):
        values.setdefault("rope_scaling", None)  # One set for each kind of layer: the family's job.
        return
    # As in transformers, a rope_scaling that someone added wins over rope_parameters.
    scaling = dict(values.get("rope_scaling") or folded)
    theta = scaling.pop("rope_theta", None) or values.get("rope_theta") or folded.get("rope_theta")
    if theta:
        values["rope_theta"] = theta
    values["rope_scaling"] = None if rope_kind(scaling) == "default" else scaling


def _complete_yarn(config: ModelConfig) -> None:
    """Readers disagree on this default, so write the one that transformers uses."""
    scaling, key = config.values.get("rope_scaling") or {}, "original_max_position_embeddings"
    if rope_kind(scaling) == "yarn" and key not in scaling:
        scaling[key] = config.count("max_position_embeddings")
