"""Refuses a config that contradicts itself, and so runs nowhere."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from streamq.errors import InputError
from streamq.families.model_types import config_in
from streamq.families.registry import family_in
from streamq.models.attention import binding_window
from streamq.models.config import layer_count, text_model
from streamq.models.family import Family, FamilyLogic, ModelConfig, bad_setting
from streamq.models.rope import rope_of, scaled_ropes

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_CHOSEN = (
    "top_k_experts",
    "num_experts_per_tok",
    "num_experts_per_token",
    "moe_top_k",
    "moe_topk",
    "moe_k",
)
# Each of the first is shared by equally many of the second.
_SHARING = (
    ("num_attention_groups", "num_attention_heads"),
    ("num_key_value_heads", "num_attention_heads"),
    ("linear_num_key_heads", "linear_num_value_heads"),
    ("n_groups", "mamba_num_heads"),
    ("mamba_n_groups", "mamba_n_heads"),
    ("o_groups", "num_attention_heads*head_dim"),
)
_LISTS = ("layer_types", "mlp_layer_types")
_PREDICTORS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


def refuse_unrunnable(raw: dict[str, Any], path: str) -> None:
    """It passes what it cannot read, since the runtimes know more models and more spellings."""
    # Gemma's drafters have its text_config, but take all their keys from the model that they serve.
    family = None if str(raw.get("model_type")).endswith("_assistant") else family_in(raw)
    try:
        config = config_in(raw, path, family or Family("", {}))
    except InputError:
        # Without the family's own spelling, only faults of the config remain.
        if family and "num_hidden_layers" in text_model(raw):
            _check_lists(config_in(raw, path, replace(family, logic=FamilyLogic())))
        return
    if family or (config.model_type.defaults and "num_hidden_layers" in config.values):
        _check_lists(config)
        _check_positions(config)
    for layer in _layers(config) if family else [config]:
        _check_heads(layer)
        _check_experts(layer)


def _layers(config: ModelConfig) -> Iterator[ModelConfig]:
    return map(config.at, range(layer_count(config.values, config.path)))


def _whole(config: ModelConfig, *keys: str) -> tuple[str, int]:
    """The first of these that is a whole number, or else 0."""
    found = ((key, value) for key in keys if type(value := config.values.get(key)) is int)
    return next(found, ("", 0))


def _check_lists(config: ModelConfig) -> None:
    layers = layer_count(config.values, config.path)
    for key in _LISTS:
        listed = config.values.get(key)
        if isinstance(listed, list) and not 0 <= len(listed) - layers <= max(
            0, _whole(config, *_PREDICTORS)[1]
        ):
            raise InputError(
                f"{config.path}: {key} has {len(listed):,} entries, but must be as long as "
                f"num_hidden_layers ({layers}). Restore the model's config."
            )


def _check_positions(config: ModelConfig) -> None:
    """Reading them is the check."""
    binding_window(config)
    list(scaled_ropes(config))
    if config.values.get("rope_theta") is not None:
        rope_of(config, 0)


def _check_heads(config: ModelConfig) -> None:
    for key, product in _SHARING:
        if key == "num_key_value_heads" and "num_attention_groups" in config.values:
            continue  # That is the one in use.
        groups, total = _whole(config, key)[1], 1
        for factor in product.split("*"):
            total *= _whole(config, factor)[1]
        if groups > 0 and total % groups:
            raise bad_setting(config.path, key, groups, f"a divisor of {product} ({total})")


def _check_experts(config: ModelConfig) -> None:
    values, own = config.values, config.family.experts
    if config.family.weights and not values["sparse"]:
        return
    name, experts = _whole(config, *([own] if own else (*EXPERT_COUNTS, "moe_num_experts")))
    if experts < (1 if own else 2):  # Some dense models count none, or one.
        return
    defaults = config.model_type.defaults | config.family.defaults
    key, chosen = _whole(config, *sorted(_CHOSEN, key=lambda key: key not in defaults))
    if key and not 0 < chosen <= experts + _whole(config, "zero_expert_num")[1]:
        raise bad_setting(config.path, key, chosen, f"from 1 to {name} ({experts})")
    groups, kept = _whole(config, "n_group")[1], _whole(config, "topk_group")[1]
    if "n_group" not in defaults or groups < 1 or values.get("topk_method") == "greedy":
        return
    if experts % groups or experts < 2 * groups:  # A group is judged by its best two.
        wanted = f"a divisor of {name} ({experts}) that leaves two in each group"
        raise bad_setting(config.path, "n_group", groups, wanted)
    if _whole(config, "topk_group")[0] and not 0 < kept <= groups:
        raise bad_setting(config.path, "topk_group", kept, f"from 1 to n_group ({groups})")
