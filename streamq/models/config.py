"""config.json in one spelling, whichever version of transformers saved it."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeGuard

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.models.family import Family, ModelConfig, ModelType, bad_setting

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
_OUTER_KEYS = ("dtype", "eos_token_id", "tie_word_embeddings", "torch_dtype")
FULL, LINEAR, SLIDING = "full_attention", "linear_attention", "sliding_attention"
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_hidden_layers",
    "vocab_size",
)
_MOST_LAYERS = 10_000
# No runtime tells GELU from its approximations.
_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}


def read_config(
    raw: dict[str, Any], path: str, family: Family, model_type: ModelType | None = None
) -> ModelConfig:
    values, model_type = text_model(raw), model_type or ModelType()
    if isinstance(nested := raw.get("text_config"), dict):
        values |= {key: nested[key] for key in family.text_keys if key in nested}
    implied = _implied(values, family, model_type)
    theta = implied.pop("rope_theta", None)
    values |= implied
    family.logic.respell(values, path)
    for other, ours in {"dtype": "torch_dtype", **family.aliases}.items():
        if values.get(ours) is None and other in values:
            values[ours] = values[other]
    _spell_out_rope(values, path)
    folded = (values.get("rope_parameters") or {}).get("rope_theta")
    overruled = {"rope_theta": folded} if folded and values.get("rope_theta") is None else {}
    if theta and values.get("rope_theta") is None:
        values["rope_theta"] = implied["rope_theta"] = theta
    config = ModelConfig(values, family, path, model_type, overruled=overruled, whole=raw)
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
    # Generic rules know no shapes, so these may be wrong guesses that the runtime does not need.
    guessed = set() if family.weights else {"head_dim", "num_key_value_heads"} - {*text_model(raw)}
    return replace(config, implied=frozenset({*implied, *guessed} - {"rope_parameters"}))


def _implied(values: dict[str, Any], family: Family, model_type: ModelType) -> dict[str, Any]:
    """The model type's values for the keys that a config omits."""
    renamed = {ours: values[other] for other, ours in model_type.aliases.items() if other in values}
    known = {*values, *family.defaults}
    if values.get("rope_parameters") is None:
        known.discard("rope_parameters")
    if values.get("rope_scaling"):
        known.add("rope_parameters")
    usual = copy.deepcopy(model_type.defaults) | renamed
    return {key: value for key, value in usual.items() if key not in known}


def activation_named(name: object) -> object:
    """One name for each function. Any other value stays as it is."""
    return _ACTIVATIONS.get(name, name) if isinstance(name, str) else name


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


def model_type_of(checkpoint: Checkpoint) -> str:
    """Of the language model."""
    config = checkpoint.config or {}
    name = text_model(config).get("model_type") or config.get("model_type")
    return name if isinstance(name, str) and name and name.isprintable() else "unknown"


def _spell_out_rope(values: dict[str, Any], path: str) -> None:
    """Version 5 folds rope_theta and rope_scaling into rope_parameters; older readers miss it."""
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(values.get(key) or {}, dict):
            raise bad_setting(path, key, values[key], "an object")
    folded = values.get("rope_parameters") or {}
    if is_by_layer_type(folded):
        values.setdefault("rope_scaling", None)  # One set for each kind of layer: the family's job.
        return
    # As in transformers, a rope_scaling that someone added replaces all of rope_parameters.
    scaling = dict(values.get("rope_scaling") or folded)
    theta = scaling.pop("rope_theta", None)
    if theta:
        values["rope_theta"] = theta
    values["rope_scaling"] = None if rope_kind(scaling) == "default" else scaling
    if rope_kind(scaling) == "default" != rope_kind(folded):  # Or it would hold again.
        values["rope_parameters"] = scaling | ({"rope_theta": theta} if theta else {})


def _complete_yarn(config: ModelConfig) -> None:
    """Readers disagree on this default. A value beside rope_scaling still outranks it."""
    scaling, key = config.values.get("rope_scaling") or {}, "original_max_position_embeddings"
    if rope_kind(scaling) == "yarn" and key not in scaling:
        scaling[key] = config.count("max_position_embeddings")


def layer_count(values: dict[str, Any], path: str) -> int:
    """Bounded, because the families build a list of this length."""
    layers = values.get("num_hidden_layers")
    if type(layers) is not int or not 0 < layers <= _MOST_LAYERS:
        wanted = f"a whole number from 1 to {_MOST_LAYERS:,}"
        raise bad_setting(path, "num_hidden_layers", layers, wanted)
    return layers


def per_layer(
    values: dict[str, Any], path: str, key: str, allowed: Collection[object] | None = None
) -> list[Any] | None:
    """A list of `allowed` values, or else of numbers, less its entries for prediction layers."""
    entries, layers = values.get(key), layer_count(values, path)
    if entries is None:
        return None
    if isinstance(entries, list) and len(entries) >= layers:
        entries = entries[:layers]
        if all(
            type(e) in (int, float) if allowed is None else e in tuple(allowed) for e in entries
        ):
            return entries
    kind = "a number" if allowed is None else " or ".join(map(str, allowed))
    raise bad_setting(path, key, entries, f"a list with {kind} for each of {layers} layers")


def spell_out_layer_types(values: dict[str, Any], path: str, other: str, period: int) -> None:
    """Where the config has no list, one layer in each `period` has full attention: the last."""
    layers, kinds = layer_count(values, path), values.get("layer_types")
    if kinds is None:
        kinds = periodic_layer_types(layers, other, period)
    if type(kinds) is not list or kinds.count(FULL) + kinds.count(other) != len(kinds):
        raise bad_setting(path, "layer_types", kinds, f"a list of {FULL} and {other}")
    if len(kinds) != layers:
        raise bad_setting(path, "layer_types", kinds, f"as long as num_hidden_layers ({layers})")
    values["layer_types"] = list(kinds)


def periodic_layer_types(layers: int, other: str, period: int) -> list[str]:
    return [other if number % period else FULL for number in range(1, layers + 1)]


def regular_period(kinds: list[str], other: str) -> int:
    """The period that gives these layer types, or 0."""
    period = kinds.index(FULL) + 1 if FULL in kinds else 0
    return period if period and kinds == periodic_layer_types(len(kinds), other, period) else 0


def layer_type(values: dict[str, Any], layer: int | None) -> str | None:
    """None outside the layers, and for a layer that only a tensor's name claims."""
    kinds: list[str] = values["layer_types"]
    return kinds[layer] if layer is not None and layer < len(kinds) else None


def rope_kind(rope: Mapping[str, Any]) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def is_by_layer_type(rope: object) -> TypeGuard[dict[str, Any]]:
    """Whether each kind of layer has rope settings of its own."""
    return isinstance(rope, dict) and any(isinstance(each, dict) for each in rope.values())


def lift_rotary_share(values: dict[str, Any]) -> None:
    """In transformers, the value among the rope settings outranks the one beside them."""
    rope = values.get("rope_scaling") or values.get("rope_parameters")
    if isinstance(rope, dict) and rope.get("partial_rotary_factor") is not None:
        values["partial_rotary_factor"] = rope["partial_rotary_factor"]


def stated_prediction_layers(config: ModelConfig) -> int:
    key = "num_nextn_predict_layers"
    return min(config.count(key), _MOST_LAYERS) if config.values.get(key) else 0


def as_wrapper(model_type: str, text: dict[str, Any]) -> dict[str, Any]:
    """Loaders look for a few of the text model's keys outside text_config."""
    outer = {key: text[key] for key in _OUTER_KEYS if key in text}
    inner = {key: value for key, value in text.items() if key != "architectures"}
    return outer | {"model_type": model_type, "text_config": inner}


def full_and_sliding_ropes(values: dict[str, Any], sliding_key: str) -> dict[str, Any] | None:
    """The keys to set, if the sliding layers' rope is a plain one with a theta of its own."""
    sets, added = values["rope_parameters"], values.get("rope_scaling") or {}
    if not all(type(each) is dict for each in (sets.get(FULL), sets.get(SLIDING), added)):
        return None
    full, sliding = sets[FULL] | added, sets[SLIDING]
    theta, sliding_theta = full.pop("rope_theta", None), sliding.get("rope_theta")
    thetas = {sliding_key: sliding_theta, "rope_theta": theta}  # The two keys may be one.
    if (
        not (theta and sliding_theta)
        or thetas[sliding_key] != sliding_theta
        or rope_kind(sliding) != "default"
        or any(each.get("partial_rotary_factor") not in (None, 1) for each in (full, sliding))
    ):
        return None
    return thetas | {"rope_scaling": None if rope_kind(full) == "default" else full}
