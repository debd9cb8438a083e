"""The names under which a forward pass reports the largest activations, and a plan finds them."""

import re

from streamq.models.weights import Weight

# Modules that make the keys of a plain cache, alone or beside queries and values.
KEY_PROJECTIONS = ("k_proj", "qkv_proj")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def input_peak_name(weight: Weight) -> str:
    """The same for any cut of a stored matrix, and for that matrix in all of a layer's experts.

    A target may give a bare decoder the prefix that a family reads it without.
    """
    return _EXPERT_NUMBER.sub("*", weight.stored.name.removeprefix("model."))


def cache_peak_names(key_projection: Weight) -> tuple[str, str]:
    """Of the keys, and of the values."""
    name = input_peak_name(key_projection)
    return f"{name}:keys", f"{name}:values"
