"""Steps that several families take to bring a config into their spelling."""

from typing import Any

from streamq.errors import InputError

FULL, LINEAR, SLIDING = "full_attention", "linear_attention", "sliding_attention"
_MOST_LAYERS = 100_000


def bad_setting(path: str, key: str, value: object, wanted: str) -> InputError:
    found = "missing" if value is None else f"{value!r:.60}"
    return InputError(
        f"{path}: {key} is {found}, but must be {wanted}. Restore the model's config."
    )


def spell_out_layer_types(values: dict[str, Any], path: str, other: str, period: int) -> None:
    """Where the config has no list, one layer in each `period` has full attention: the last."""
    layers, kinds = values.get("num_hidden_layers"), values.get("layer_types")
    if type(layers) is not int or not 0 < layers <= _MOST_LAYERS:
        wanted = f"a whole number from 1 to {_MOST_LAYERS:,}"
        raise bad_setting(path, "num_hidden_layers", layers, wanted)
    if kinds is None:
        kinds = periodic_layer_types(layers, other, period)
    if type(kinds) is not list or kinds.count(FULL) + kinds.count(other) != len(kinds):
        raise bad_setting(path, "layer_types", kinds, f"a list of {FULL} and {other}")
    if len(kinds) != layers:
        raise bad_setting(path, "layer_types", kinds, f"as long as num_hidden_layers ({layers})")
    values["layer_types"] = list(kinds)


def periodic_layer_types(layers: int, other: str, period: int) -> list[str]:
    return [other if number % period else FULL for number in range(1, layers + 1)]


def layer_type(values: dict[str, Any], layer: int | None) -> str | None:
    """None outside the layers, and for a layer that only a tensor's name claims."""
    kinds: list[str] = values["layer_types"]
    return kinds[layer] if layer is not None and layer < len(kinds) else None


def lift_rotary_share(values: dict[str, Any]) -> None:
    """In transformers, the value among the rope settings outranks the one beside them."""
    rope = values.get("rope_scaling") or values.get("rope_parameters")
    if isinstance(rope, dict) and rope.get("partial_rotary_factor") is not None:
        values["partial_rotary_factor"] = rope["partial_rotary_factor"]
