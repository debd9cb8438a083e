"""Moves transformers 5's rope settings to where mlx-lm looks, for a family that we do not know."""

from typing import Any

from streamq.models.respelling import (
    FULL,
    SLIDING,
    is_by_layer_type,
    lift_rotary_share,
    regular_period,
    rope_kind,
)

_READ_BY_LAYER_TYPE = ("laguna", "mellum", "spark2_5")  # mlx-lm takes these as they are.
# In these, mlx-lm scales only the full layers. The key is that of the sliding layers' theta.
_SLIDING_THETA = {"gemma3_text": "rope_local_base_freq", "olmo3": "rope_theta"}
_BY_LAYER_TYPE = "its rope differs between layer types in a way that mlx-lm would not follow"


class UnliftableRopeError(Exception):
    """Its message is the cause."""


def with_lifted_rope(given: dict[str, Any]) -> dict[str, Any]:
    values = dict(given)
    if is_by_layer_type(values.get("rope_scaling")):
        raise UnliftableRopeError(_BY_LAYER_TYPE)
    if is_by_layer_type(values.get("rope_parameters")):
        if values["model_type"] in _READ_BY_LAYER_TYPE:
            return values
        if values["model_type"] in _SLIDING_THETA:
            _lift_full_and_sliding(values, _SLIDING_THETA[values["model_type"]])
        else:
            values["rope_parameters"] = _only_set(values)
    lift_rotary_share(values)
    return values


def _only_set(values: dict[str, Any]) -> dict[str, Any]:
    sets, kinds = values["rope_parameters"], values.get("layer_types")
    used = [sets.get(str(kind)) for kind in (kinds if kinds and type(kinds) is list else sets)]
    if values.get("rope_scaling") or type(used[0]) is not dict or used.count(used[0]) < len(used):
        raise UnliftableRopeError(_BY_LAYER_TYPE)
    if is_by_layer_type(used[0]):
        raise UnliftableRopeError(_BY_LAYER_TYPE)
    return used[0]


def _lift_full_and_sliding(values: dict[str, Any], sliding_key: str) -> None:
    sets, added = values["rope_parameters"], values.get("rope_scaling") or {}
    if not all(type(each) is dict for each in (sets.get(FULL), sets.get(SLIDING), added)):
        raise UnliftableRopeError(_BY_LAYER_TYPE)
    full, sliding = sets[FULL] | added, sets[SLIDING]
    theta, sliding_theta = full.pop("rope_theta", None), sliding.get("rope_theta")
    values[sliding_key] = sliding_theta
    values["rope_theta"] = theta
    if (
        not (theta and sliding_theta)
        or values[sliding_key] != sliding_theta
        or rope_kind(sliding) != "default"
        or any(each.get("partial_rotary_factor") not in (None, 1) for each in (full, sliding))
    ):
        raise UnliftableRopeError(_BY_LAYER_TYPE)
    values["rope_scaling"] = None if rope_kind(full) == "default" else full
    if values["model_type"] == "gemma3_text" and type(values.get("layer_types")) is list:
        # mlx-lm reads this in place of layer_types, to tell which layer gets which rope.
        values["sliding_window_pattern"] = regular_period(values["layer_types"], SLIDING)
        if not values["sliding_window_pattern"]:
            raise UnliftableRopeError("its layer_types have no regular full attention")
