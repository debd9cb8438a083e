"""The keys that give a config's meaning in mlx-lm, and the settings that no keys give.

What mlx-lm reads rightly stays as the source spells it. What is added keeps the meaning in
transformers too, for the way back.
"""

import math
from collections.abc import Iterator
from typing import Any

from streamq.errors import InputError
from streamq.models.attention import binding_window, layer_kinds
from streamq.models.config import FULL, activation_named
from streamq.models.family import ModelConfig
from streamq.models.rope import (
    LONGEST,
    ORIGINAL,
    SHARE,
    USUAL_BETAS,
    Rope,
    longrope_magnitude,
    rope_doubts,
    scaled_ropes,
)

_KINDS = (
    *("default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn"),
    *("deepseek_yarn", "mrope", "telechat3-yarn"),  # transformers has none of these.
)


def spelled_for_mlx(config: ModelConfig) -> dict[str, Any]:
    if config.is_literal:
        return config.stated
    needed = config.model_type.mlx_needs
    values = config.stated | {key: config.values[key] for key in needed if key in config.values}
    if "layer_types" in needed and not values.get("layer_types"):
        values["layer_types"] = layer_kinds(config)
    for kind, rope in scaled_ropes(config):
        if kind is None:
            values["rope_scaling"] = _rope_settings(config, values["rope_scaling"], rope)
        else:
            sets = values["rope_parameters"]
            values["rope_parameters"] = sets | {kind: _rope_settings(config, sets[kind], rope)}
        if rope.kind in ("dynamic", "longrope") and LONGEST in config.values:
            values[LONGEST] = config.values[LONGEST]
    if config.family.mlx.folds_rope:
        values["rope_parameters"] = _folded(config, values)
    if config.family.mlx.windows == "listed":
        _list_layers(values, config)
    return values


def _rope_settings(config: ModelConfig, given: dict[str, Any], rope: Rope) -> dict[str, Any]:
    settings = dict(given)

    def give(key: str, wanted: object, unsaid: object = None) -> None:
        """`unsaid` is what mlx-lm takes without the key."""
        if settings.get(key, unsaid) != wanted:
            settings[key] = wanted

    if rope.kind != (settings.get("type") or settings.get("rope_type")):
        settings |= {"type": rope.kind, "rope_type": rope.kind}
    if rope.kind == "proportional":
        give(SHARE, rope.share, 1)
    if rope.original:
        give(ORIGINAL, int(rope.original), {"llama3": 8192, "yarn": 4096}.get(rope.kind))
    if rope.kind == "yarn":
        give("factor", rope.factor)
        for key, usual in USUAL_BETAS.items():
            give(key, getattr(rope, key), usual)
        if rope.factor > 1 and config.family.mlx.has_yarn_magnitude:
            # mlx-lm reads no attention_factor, and always takes the ratio of these two gains.
            give("mscale_all_dim", rope.mscale_all_dim, 0)
            gain, own = rope.magnitude * rope.gain(rope.mscale_all_dim), settings.get("mscale", 1)
            if own is None or not math.isclose(rope.gain(own), gain):
                settings["mscale"] = (gain - 1) / (0.1 * math.log(rope.factor))
                settings["attention_factor"] = rope.magnitude
    return settings


def _folded(config: ModelConfig, values: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = values.get("rope_parameters") or {}
    wanted = {"rope_type": "default", **(values["rope_scaling"] or {})}
    if "type" in wanted:
        wanted["rope_type"] = wanted["type"]
    wanted["rope_theta"] = config.real("rope_theta", default=1e4)
    kinds = dict.fromkeys(("type", "rope_type"), given.get("type") or given.get("rope_type"))
    has_all = all((kinds | given).get(key) == value for key, value in wanted.items())
    return given if has_all else wanted | {k: v for k, v in given.items() if "llama_4" in k}


def _list_layers(values: dict[str, Any], config: ModelConfig) -> None:
    """Its Llama slides just where layer_types says so, and fails unless some layer does not."""
    kinds = layer_kinds(config)
    if FULL not in kinds:
        values.pop("layer_types", None)
    elif kinds != (values.get("layer_types") or [FULL] * len(kinds)):
        values["layer_types"] = kinds
    if len(set(kinds)) > 1:
        values["sliding_window"] = config.values["sliding_window"]


def departures(config: ModelConfig) -> Iterator[str]:
    """Ways in which the output will load, and compute something else than the source."""
    limits, name = config.family.mlx, config.family.name
    for setting in dict.fromkeys([*_other_than(config, limits.assumes), *_ignored(config)]):
        yield (
            f"{limits.runtime} ignores {setting} for {name}, so its results can differ from the "
            "source's."
        )
    slides = limits.windows == "own" or (limits.windows == "listed" and FULL in layer_kinds(config))
    if not slides and (window := binding_window(config)):
        yield (
            f"{limits.runtime} ignores sliding_window = {window} for {name}, so its results differ "
            f"from the source's beyond {window:,} tokens."
        )
    yield from rope_doubts(config)


def _ignored(config: ModelConfig) -> Iterator[str]:
    limits = config.family.mlx
    if "rope_scaling" in limits.assumes:
        return
    for _, rope in scaled_ropes(config):
        if not rope.truncate:
            yield "truncate = false in rope_scaling"
        if rope.short_factor != rope.long_factor:
            yield f"LongRoPE's short_factor, meant for up to {rope.original:,.0f} tokens,"
        if rope.kind == "longrope":
            factor = config.real(LONGEST) / rope.original
            if not math.isclose(rope.magnitude, longrope_magnitude(factor, rope.original)):
                yield "LongRoPE's factor and attention_factor"
        elif rope.factor <= 1 and rope.magnitude != 1:
            yield "attention_factor in rope_scaling"
    stated = (config.values["rope_scaling"] or {}).get("attention_factor")
    if not limits.has_yarn_magnitude and stated is not None:
        yield "attention_factor in rope_scaling"


def refuse_unloadable(config: ModelConfig) -> None:
    limits = config.family.mlx
    settings = _other_than(config, limits.requires)
    if limits.derives_head_dim:
        derived = config.count("hidden_size") // config.count("num_attention_heads")
        settings += _other_than(config, {"head_dim": derived})
    if limits.rope_kinds or ("rope_scaling" not in limits.assumes and config.model_type.defaults):
        found = {rope.kind for _, rope in scaled_ropes(config)} or {"default"}
        others = found.difference(limits.rope_kinds or _KINDS)
        settings += [f"a rope of type {kind!r:.60}" for kind in sorted(others)]
    is_periodic = limits.windows == "own" and isinstance(config.model_type.windows, int)
    if is_periodic and not config.family.weights and FULL not in layer_kinds(config):
        settings.append(f"no layer of {FULL}")
    if absent := sorted({*config.model_type.mlx_needs} - {*config.values, "layer_types"}):
        raise InputError(
            f"{config.path}: {limits.runtime} cannot load {config.family.name} without "
            f"{', '.join(absent)}. Copy that from the config which the model's maker published, or "
            "choose another target with --to."
        )
    if settings:
        raise InputError(
            f"{config.path}: {limits.runtime} cannot load {config.family.name} with "
            f"{' and '.join(settings)}. Choose another target with --to."
        )


def _other_than(config: ModelConfig, expected: dict[str, Any]) -> list[str]:
    return [
        f"{key} = {config.values[key]}" if key in config.values else f"{key} unset"
        for key, value in expected.items()
        if activation_named(config.values.get(key) or False) != activation_named(value or False)
    ]
