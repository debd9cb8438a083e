from typing import Any

from streamq.errors import InputError
from streamq.models.config import FULL, SLIDING, layer_type, spell_out_layer_types
from streamq.models.family import FamilyLogic, ModelConfig, bad_setting, beyond_mlx

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
# Other decoders have them. Here they mean nothing, and would only mislead a reader.
_FOREIGN_KEYS = ("hidden_act", "rope_scaling", "rope_theta")


class Logic(FamilyLogic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        spell_out_layer_types(values, path, SLIDING, 6)
        values["layer_types"][-1] = FULL  # transformers insists.
        values.pop("hidden_act", None)
        values["hidden_size_per_layer_input"] = values.get("hidden_size_per_layer_input", 256) or 0
        values.setdefault("final_logit_softcapping", None)  # mlx-lm's default is 30.
        _spell_out_ropes(values, path)
        if "per_layer_config" in values:
            _lift_global_sizes(values, path)
        elif not values.get("attention_k_eq_v"):
            values["num_global_key_value_heads"] = None  # Both runtimes then disregard it.

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        values = config.values
        sparse = bool(values["enable_moe_block"])
        if layer is None:
            return {"has_experts": sparse}
        full = layer_type(values, layer) == FULL
        own_keys = layer < _layers_with_keys(config)
        own_values = own_keys and not (full and values["attention_k_eq_v"])
        derived: dict[str, Any] = {
            "sparse": sparse,
            "own_keys": own_keys,
            "own_values": own_values,
            "key_bias": own_keys and values["attention_bias"],
            "value_bias": own_values and values["attention_bias"],
        }
        if full:
            derived["head_dim"] = config.count("global_head_dim")
            if values.get("num_global_key_value_heads") is not None:
                derived["num_key_value_heads"] = config.count("num_global_key_value_heads")
        if values["use_double_wide_mlp"] and not own_keys:
            derived["intermediate_size"] = 2 * config.count("intermediate_size")
        if sparse:
            config.count("top_k_experts")  # No shape would show that it is missing.
        return derived

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("use_bidirectional_attention") == "all":
            raise beyond_mlx("gemma4", "use_bidirectional_attention = all")
        global_heads = values.get("num_global_key_value_heads") or values["num_key_value_heads"]
        if global_heads != values["num_key_value_heads"] and not values["attention_k_eq_v"]:
            raise beyond_mlx("gemma4", "two counts of key heads but no attention_k_eq_v")
        kept = {key: value for key, value in values.items() if key not in _FOREIGN_KEYS}
        return kept | {"model_type": "gemma4_text"}


def _layers_with_keys(config: ModelConfig) -> int:
    """Each later layer borrows from the last of these that is of its own kind."""
    kinds, shared = config.values["layer_types"], config.count_or_zero("num_kv_shared_layers")
    count = max(0, config.layers - shared)
    if shared == config.layers:
        raise InputError(
            f"{config.path}: num_kv_shared_layers leaves no layer its own keys, as in a drafter "
            "for another model. Only --to compressed-tensors takes that."
        )
    if set(kinds[:count]) != set(kinds):
        wanted = "small enough to leave a layer of each kind its own keys"
        raise bad_setting(config.path, "num_kv_shared_layers", shared, wanted)
    return count


def _spell_out_ropes(values: dict[str, Any], path: str) -> None:
    if values.get("rope_parameters") is None:
        values["rope_parameters"] = {kind: dict(rope) for kind, rope in _ROPES.items()}
    ropes = values["rope_parameters"]
    for kind in values["layer_types"]:
        rope = ropes.get(kind) if isinstance(ropes, dict) else None
        if not isinstance(rope, dict) or not rope.get("rope_theta"):
            raise bad_setting(path, "rope_parameters", ropes, f"an object with {kind}.rope_theta")


def _lift_global_sizes(values: dict[str, Any], path: str) -> None:
    """transformers 5 lists each layer's own sizes, where mlx-lm reads the published two keys."""
    listed = values["per_layer_config"] or {}
    if not isinstance(listed, dict) or not all(
        key.isdecimal() and len(key) < 9 and isinstance(own, dict) for key, own in listed.items()
    ):
        raise bad_setting(path, "per_layer_config", listed, "an object of objects, by layer number")
    by_layer = {int(key): own for key, own in listed.items()}
    usual = {
        "head_dim": values.get("head_dim") or 256,
        "num_key_value_heads": values.get("num_key_value_heads") or 4,
    }
    last = by_layer.get(values["num_hidden_layers"] - 1, {})
    wide = {key: last.get(key, value) for key, value in usual.items()}
    for layer, kind in enumerate(values["layer_types"]):
        if usual | by_layer.get(layer, {}) != (wide if kind == FULL else usual):
            raise InputError(
                f"{path}: per_layer_config sets layer {layer} apart, and streamq reads only one "
                f"head_dim and num_key_value_heads for all {FULL} layers. "
                "`--to safetensors` quantizes any tensor file."
            )
    values["global_head_dim"] = wide["head_dim"]
    values["num_global_key_value_heads"] = wide["num_key_value_heads"]
