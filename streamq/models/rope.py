"""What a config's rope settings mean, with the defaults and the precedence of transformers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamq.models.config import is_by_layer_type, layer_type, rope_kind
from streamq.models.family import ModelConfig, bad_setting

ORIGINAL, LONGEST = "original_max_position_embeddings", "max_position_embeddings"
SHARE = "partial_rotary_factor"
USUAL_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    size: int  # Of a head, or of the part that latent attention sets aside.
    share: float = 1  # Of a head's channels that turn.
    factor: float = 1
    original: float = 0  # The length of context before scaling.
    magnitude: float = 1  # What the turned queries and keys are multiplied by.
    mscale_all_dim: float = 0  # Latent attention multiplies its scores by this gain, squared.
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True
    low_freq_factor: float = 0
    high_freq_factor: float = 0
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()

    @property
    def channels(self) -> int:
        """A proportional rope spans the whole head, and its slowest pairs stand still."""
        return self.size if self.kind == "proportional" else int(self.size * self.share)

    def gain(self, weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(self.factor) if self.factor > 1 else 1.0

    def divisors(self) -> NDArray[np.float64]:
        """Of each pair's plain frequency, in a context that is no longer than the original."""
        pairs = np.arange((self.channels + 1) // 2)
        if self.kind == "longrope":
            return np.array(self.short_factor)
        if self.kind == "proportional":
            return np.where(pairs < self.share * self.size // 2, self.factor, np.inf)
        if self.kind in ("llama3", "yarn"):
            kept = self._kept_by_llama3(pairs) if self.kind == "llama3" else self._kept(pairs)
            return 1 / ((1 - kept) / self.factor + kept)
        return np.full(len(pairs), float(self.factor) if self.kind == "linear" else 1.0)

    def _kept_by_llama3(self, pairs: NDArray[np.int_]) -> NDArray[np.float64]:
        """Slow pairs are stretched by the whole factor, fast ones not at all."""
        low, high = self.low_freq_factor, self.high_freq_factor
        turns = self.original / (2 * math.pi * self.theta ** (2 * pairs / self.channels))
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
        return np.asarray(kept, np.float64)

    def _kept(self, pairs: NDArray[np.int_]) -> NDArray[np.float64]:
        """YaRN's ramp lies between the pairs that turn beta_fast and beta_slow times."""
        first, last = (
            self.channels * math.log(self.original / (2 * math.pi * turns), self.theta) / 2
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.channels - 1)
        stretched: NDArray[np.float64] = np.clip((pairs - first) / (last - first or 0.001), 0, 1)
        return 1 - stretched


def rope_of(config: ModelConfig, layer: int) -> Rope:
    config = config.at(layer)
    sets = config.values.get("rope_parameters")
    if is_by_layer_type(sets) and isinstance(config.values.get("layer_types"), list):
        return read_rope(config, sets.get(layer_type(config.values, layer) or "") or {}, layer)
    return read_rope(config, config.values["rope_scaling"] or {}, layer)


def scaled_ropes(config: ModelConfig) -> Iterator[tuple[str | None, Rope]]:
    """That of rope_scaling under None, and those of rope_parameters by their type of layer."""
    if scaling := config.values["rope_scaling"]:
        yield None, read_rope(config, scaling)
    if is_by_layer_type(sets := config.values.get("rope_parameters")):
        for kind, own in sets.items():
            if isinstance(own, dict) and rope_kind(own) != "default":
                yield kind, read_rope(config, own)


def read_rope(config: ModelConfig, settings: Mapping[str, Any], layer: int = 0) -> Rope:
    def inner_first(key: str, default: float) -> float:
        place = config.values if settings.get(key) is None else settings
        return default if place.get(key) is None else config.real(key, place, 0, layer)

    if not isinstance(kind := rope_kind(settings), str):
        raise bad_setting(config.path, "rope_type", kind, "a name")
    rope = Rope(
        config.model_type.rope_kinds.get(kind, kind),
        inner_first("rope_theta", 1e4),
        config.count("qk_rope_head_dim" if config.values.get("qk_rope_head_dim") else "head_dim"),
        inner_first(SHARE, 1),
    )
    if rope.theta <= 1:
        raise bad_setting(config.path, "rope_theta", rope.theta, "a number above 1")
    if rope.share > 1:
        raise bad_setting(config.path, SHARE, rope.share, "a number from 0 to 1")
    if rope.kind in ("linear", "dynamic", "proportional"):
        usual = 1 if rope.kind == "proportional" else None
        return replace(rope, factor=config.real("factor", settings, usual))
    if rope.kind not in ("llama3", "longrope", "yarn"):
        return rope
    rope = replace(rope, original=_original(config, settings))
    if rope.kind == "llama3":
        keys = ("factor", "low_freq_factor", "high_freq_factor")
        factor, low, high = (config.real(key, settings) for key in keys)
        return replace(rope, factor=factor, low_freq_factor=low, high_freq_factor=high)
    factor = config.real("factor", settings, 0) or config.real(LONGEST) / rope.original
    read = _yarn if rope.kind == "yarn" else _longrope
    rope = read(config, settings, replace(rope, factor=factor))
    return replace(rope, magnitude=config.real("attention_factor", settings, rope.magnitude))


def _original(config: ModelConfig, settings: Mapping[str, Any]) -> float:
    """This one key counts for more beside the settings than among them, if all layers share it."""
    is_shared = not (config.model_type.rope_by_layer_type or config.is_literal)
    outer = config.real(ORIGINAL, default=0) if is_shared else 0
    original = outer or config.real(ORIGINAL, settings, 0) or config.real(LONGEST)
    if original <= 1:
        raise bad_setting(config.path, ORIGINAL, original, "a number above 1")
    return original


def _yarn(config: ModelConfig, settings: Mapping[str, Any], rope: Rope) -> Rope:
    own, shared = (
        config.real(key, settings, 0, signed=True) for key in ("mscale", "mscale_all_dim")
    )
    if min(rope.gain(own), rope.gain(shared)) <= 0:
        raise bad_setting(config.path, "mscale", min(own, shared), "a positive number")
    fast, slow = (config.real(key, settings, usual) for key, usual in USUAL_BETAS.items())
    # transformers looks for truncate only in settings that all layers share.
    truncate = config.model_type.rope_by_layer_type or bool(settings.get("truncate", True))
    return replace(
        rope,
        magnitude=rope.gain(own) / rope.gain(shared) if own and shared else rope.gain(),
        mscale_all_dim=shared,
        beta_fast=fast,
        beta_slow=slow,
        truncate=truncate,
    )


def _longrope(config: ModelConfig, settings: Mapping[str, Any], rope: Rope) -> Rope:
    def factors(key: str) -> tuple[float, ...]:
        listed, pairs = settings.get(key), (rope.channels + 1) // 2
        if not isinstance(listed, list) or len(listed) not in (1, pairs):
            raise bad_setting(config.path, key, listed, f"a list of {pairs} numbers")
        return tuple(config.real(key, {key: each}) for each in listed)

    return replace(
        rope,
        short_factor=factors("short_factor"),
        long_factor=factors("long_factor"),
        magnitude=longrope_magnitude(rope.factor, rope.original),
    )


def longrope_magnitude(factor: float, original: float) -> float:
    return math.sqrt(1 + math.log(factor, original)) if factor > 1 else 1.0


def rope_doubts(config: ModelConfig) -> Iterator[str]:
    """Where transformers reads a config otherwise than its author is likely to have meant."""
    values = config.values
    written = (values.get("rope_parameters") or {}).get("rope_theta")
    if written and values["rope_scaling"] and written != (used := values.get("rope_theta", 1e4)):
        yield (
            f"{config.path} has both rope_scaling and rope_parameters. transformers disregards the "
            f"second, so the output has rope_theta {used!r:.30}, not {written!r:.30}. To keep "
            "that, add it to rope_scaling."
        )
