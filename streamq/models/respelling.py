"""Steps that several families take to bring a config into their spelling."""

from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

from streamq.errors import InputError

FULL, LINEAR, SLIDING = "full_attention", "linear_attention", "sliding_attention"
_MOST_LAYERS = 10_000


def bad_setting(path: str, key: str, value: object, wanted: str) -> InputError:
    found = "missing" if value is None else f"{value!r:.60}"
    return InputError(
        f"{path}: {key} is {found}, but must be {wanted}. Restore the model's config."
    )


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
        if all(_is_number(e) if allowed is None else e in tuple(allowed) for e in entries):
            return entries
    kind = "a number" if allowed is None else " or ".join(map(str, allowed))
    raise bad_setting(path, key, entries, f"a list with {kind} for each of {layers} layers")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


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
