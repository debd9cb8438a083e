"""Writes streamq/families/model_types.json from the installed transformers and mlx-lm.

Run it after upgrading either. streamq/families/model_types.py says what each key means.
"""

import dataclasses
import importlib
import json
import pkgutil
from pathlib import Path
from typing import Any

import mlx_lm.models
import transformers
from mlx_lm.utils import MODEL_REMAPPING
from transformers import CONFIG_MAPPING

from streamq.families.model_types import TABLE
from streamq.families.quirks import quirks
from streamq.families.registry import family_of
from streamq.models.attention import WINDOW_KEYS
from streamq.models.config import FULL, SIZES, SLIDING, is_by_layer_type, regular_period
from streamq.models.rope import LONGEST, ORIGINAL, SHARE

# Text models that one of mlx-lm's computes under another name.
_MODULES = MODEL_REMAPPING | {"gemma4_unified_text": "gemma4_text"}
_MODULES |= {name: _MODULES.get(own, own) for name, own in quirks().mlx.other_names.items()}
_OLDER_KINDS = {
    "phi3": {"su": "longrope", "yarn": "longrope"},
}
_ALWAYS_BIASED = ("phimoe",)  # In mlx-lm and as published, but not by default.
_SWITCHES = (
    "attention_bias",
    "attn_logit_softcapping",
    "clip_qkv",
    "final_logit_softcapping",
    "hidden_act",
    "hidden_activation",
    "mlp_bias",
    "partial_rotary_factor",
)
_POSITIONS = ("rope_parameters", "rope_theta", LONGEST, ORIGINAL, SHARE)
_DERIVED = ("head_dim", "num_key_value_heads")
_ELSEWHERE = (
    "model_type",
    "moe_layer_end_index",  # mlx-lm spells "the last" by leaving it out.
    "rope_parameters",
    "tie_word_embeddings",
    "time_step_limit",  # Each spells "no limit" in its own way.
)
_ABSENT = dataclasses.MISSING


def table() -> dict[str, dict[str, Any]]:
    modules = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)}
    loaded = {name: {"in_mlx": True} for name in (*filter(_is_model, modules), *MODEL_REMAPPING)}
    modules.remove("olmo")  # Importing it ends the program, unless its maker's package is there.
    entries = {}
    for name in sorted(CONFIG_MAPPING.keys()):
        module = _MODULES.get(name, name)
        if not (module in modules or family_of(name)):
            continue
        config = CONFIG_MAPPING[name]()
        if text := getattr(config, "text_config", None):
            entries[name] = {"text_type": text.model_type}
        elif name in quirks().mlx.refused or module not in modules or _was_never_generic(name):
            entries[name] = _entry(config, None)
        elif "num_attention_heads" in _declared(config) and hasattr(config, "vocab_size"):
            arguments = importlib.import_module(f"mlx_lm.models.{module}").ModelArgs
            entries[name] = _entry(config, arguments)
    joined = {name: entries.get(name, {}) | loaded.get(name, {}) for name in {*entries, *loaded}}
    return {name: {k: v for k, v in joined[name].items() if v} for name in sorted(joined)}


def _was_never_generic(name: str) -> bool:
    return bool((family := family_of(name)) and not family.was_generic)


def _is_model(module: str) -> bool:
    return "ModelArgs" in Path(mlx_lm.models.__path__[0], f"{module}.py").read_text("utf-8")


def _declared(config: Any) -> dict[str, Any]:
    """A default of None may stand for a value that follows from others."""
    fields = dataclasses.fields(config)
    return {f.name: None if f.default is _ABSENT else f.default for f in fields}


def _entry(config: Any, arguments: Any) -> dict[str, Any]:
    """`arguments` is mlx-lm's class of them. Without it, all but the sizes is a family's job."""
    declared, rope = _declared(config), getattr(config, "rope_parameters", None) or {}
    entry: dict[str, Any] = {"mlx_needs": [key for key in SIZES if declared.get(key)]}
    kept, aliases = {*SIZES, *WINDOW_KEYS}, {}
    if arguments:
        aliases = {a: b for pair in config.attribute_map.items() for a, b in (pair, pair[::-1])}
        declared |= _rope_defaults(config, rope)
        declared = {
            key: declared[own] for key, own in aliases.items() if own in declared
        } | declared
        entry = _in_mlx(declared, arguments)
        if config.model_type in _ALWAYS_BIASED:
            entry["mlx_ignores"].remove("attention_bias")
        kept |= {*entry["mlx_needs"], *entry["mlx_ignores"], *_DERIVED, *_POSITIONS}
    defaults = {
        key: declared[key] for key in sorted(kept & {*declared}) if _is_value(declared, key)
    }
    return entry | {
        "defaults": defaults,
        "aliases": {other: own for other, own in sorted(aliases.items()) if own in defaults},
        "windows": _windows(type(config)) if "sliding_window" in declared else None,
        "reads_layer_types": "layer_types" in declared,
        "rope_kinds": _OLDER_KINDS.get(config.model_type),
        "rope_by_layer_type": is_by_layer_type(rope),
    }


def _is_value(declared: dict[str, Any], key: str) -> bool:
    return declared[key] is not None or key.endswith("softcapping")


def _rope_defaults(config: Any, rope: dict[str, Any]) -> dict[str, Any]:
    if is_by_layer_type(rope):
        is_taken = config.model_type in quirks().mlx.rope_by_layer_type
        whole = {"rope_parameters": rope} if is_taken else {}
        return {"rope_theta": rope.get(FULL, {}).get("rope_theta"), **whole}
    defaults = {key: rope[key] for key in ("rope_theta", SHARE) if key in rope}
    if rope.get("rope_type", "default") != "default":
        defaults |= {"rope_parameters": rope, "rope_theta": config.default_theta}
    return defaults


def _in_mlx(declared: dict[str, Any], arguments: Any) -> dict[str, Any]:
    read = {f.name: f for f in dataclasses.fields(arguments) if f.name not in _ELSEWHERE}
    required = [k for k, f in read.items() if f.default is _ABSENT and f.default_factory is _ABSENT]
    differing = [
        key
        for key, field in read.items()
        if key in declared
        and (field.default or None) != (declared[key] or None)
        and (_is_value(declared, key) or key in _DERIVED)
        and (field.default is not None or key not in WINDOW_KEYS)
        and key != LONGEST  # It matters only to some ropes.
        and not key.endswith("_token_id")
    ]
    ignored = [key for key in _SWITCHES if key in declared and key not in read]
    if declared.get(SHARE) == 1 or {"rotary_dim", "qk_rope_head_dim"} & {*read}:
        ignored = [key for key in ignored if key != SHARE]
    return {
        "mlx_needs": sorted({*required, *differing} - {"rope_scaling"}),
        "mlx_ignores": ignored,
    }


def _windows(config_class: Any) -> str | int:
    layers, lower = 12, 3
    config = config_class(
        num_hidden_layers=layers, sliding_window=8, use_sliding_window=True, max_window_layers=lower
    )
    kinds = getattr(config, "layer_types", None) or [SLIDING] * layers
    if kinds == [FULL] * lower + [SLIDING] * (layers - lower):
        return "upper"
    return regular_period(kinds, SLIDING) or "all"


def text() -> str:
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in table().items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    TABLE.write_text(text(), encoding="utf-8")
