"""Config keys that say something about each layer in turn."""

from collections.abc import Collection
from typing import Any

from streamq.errors import InputError


def unusable(path: str, key: str, value: object, wanted: str) -> InputError:
    found = "missing" if value is None else f"{value!r:.60}"
    return InputError(
        f"{path}: {key} is {found}, but must be {wanted}. Restore the model's config."
    )


def layer_count(values: dict[str, Any], path: str) -> int:
    """Bounded, because the families build a list of this length."""
    layers = values.get("num_hidden_layers")
    if type(layers) is not int or not 0 < layers <= 10_000:
        raise unusable(path, "num_hidden_layers", layers, "a whole number from 1 to 10,000")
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
    raise unusable(path, key, entries, f"a list with {kind} for each of {layers} layers")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
