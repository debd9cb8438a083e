"""What a config becomes in GGUF: llama.cpp's keys, and its table of divisors for the rope."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamq.containers.gguf_values import Value, f32, i32s, string, u32
from streamq.errors import InputError
from streamq.models.config import rope_kind
from streamq.models.family import ModelConfig, bad_setting

_LARGEST_COUNT = 2**31 - 1
_SMALLEST_REAL, _LARGEST_REAL = 1e-30, 1e30  # Well inside float32.
DIVISORS = "rope_freqs.weight"  # Each pair's frequency is divided by its entry.
MAGNITUDE = "rope.scaling.attn_factor"
_YARN_RAMP = {"beta_fast": 32.0, "beta_slow": 1.0}


@dataclass(frozen=True)
class Hyperparameters:
    """Collects the keys, and checks each number on the way."""

    config: ModelConfig
    keys: dict[str, Value] = field(default_factory=dict)  # Without the architecture's name.
    computed: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def real(
        self, key: str, within: Mapping[str, Any] | None = None, default: float | None = None
    ) -> float:
        """A positive number from the config, or from an object in it."""
        value: Any = (self.config.values if within is None else within).get(key)
        if not value and default is not None:
            return default
        if type(value) not in (int, float) or not _SMALLEST_REAL <= value <= _LARGEST_REAL:
            raise bad_setting(self.config.path, key, value, "a positive number")
        return float(value)

    def put_real(self, key: str, value: float) -> None:
        if not abs(value) <= _LARGEST_REAL:
            raise self.refusal(f"{key} = {value}")
        self.keys[key] = f32(value)

    def put_count(self, key: str, count: int) -> None:
        self.put_by_layer(key, [count])

    def put_by_layer(self, key: str, counts: Sequence[int]) -> None:
        if max(counts) > _LARGEST_COUNT:
            raise self.refusal(f"{key} = {max(counts)}")
        self.keys[key] = u32(counts[0]) if len(set(counts)) == 1 else i32s(counts)

    def note_ignored(self, setting: str, effect: str) -> None:
        name = self.config.family.name
        self.warnings.append(f"llama.cpp ignores {setting} for {name}, so {effect}.")

    def refusal(self, setting: str) -> InputError:
        return InputError(
            f"{self.config.path}: llama.cpp cannot run {self.config.family.name} with {setting}. "
            "Choose another target with --to."
        )


class Yarn(NamedTuple):
    factor: float
    magnitude: float  # What the rotated queries and keys are multiplied by.

    def gain(self, weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(self.factor)


def describe_rope(hparams: Hyperparameters, supported: Sequence[str]) -> None:
    values = hparams.config.values
    scaling = values["rope_scaling"] or {}
    for place in (values, scaling, values.get("rope_parameters") or {}):
        if place.get("partial_rotary_factor") not in (None, 1):
            raise hparams.refusal(f"partial_rotary_factor = {place['partial_rotary_factor']!r:.60}")
    kind = rope_kind(scaling)
    if kind not in ("default", *supported):
        raise hparams.refusal(f"rope scaling of type {kind!r:.60}")
    if kind == "dynamic":
        effect = "its results differ from the source's beyond max_position_embeddings"
        hparams.note_ignored("dynamic rope scaling", effect)
    elif kind == "linear":
        hparams.keys["rope.scaling.type"] = string("linear")
        hparams.put_real("rope.scaling.factor", hparams.real("factor", scaling))
    elif kind == "llama3":
        _describe_llama3(hparams, scaling)
    elif yarn := yarn_of(hparams):
        _describe_yarn(hparams, scaling, yarn)


def yarn_of(hparams: Hyperparameters) -> Yarn | None:
    scaling = hparams.config.values["rope_scaling"] or {}
    if rope_kind(scaling) != "yarn":
        return None
    original = hparams.real("original_max_position_embeddings", scaling)
    factor = hparams.real("factor", scaling, hparams.real("max_position_embeddings") / original)
    if factor == 1 and scaling.get("attention_factor") in (None, 1):
        return None
    if factor <= 1:
        raise hparams.refusal(f"a YaRN factor of {factor:g}")
    gain = Yarn(factor, 1).gain
    own, shared = (hparams.real(key, scaling, 0.0) for key in ("mscale", "mscale_all_dim"))
    usual = gain(own) / gain(shared) if own and shared else gain()
    return Yarn(factor, hparams.real("attention_factor", scaling, usual))


def _describe_yarn(hparams: Hyperparameters, scaling: Mapping[str, Any], yarn: Yarn) -> None:
    hparams.keys["rope.scaling.type"] = string("yarn")
    hparams.put_real("rope.scaling.factor", yarn.factor)
    original = int(hparams.real("original_max_position_embeddings", scaling))
    hparams.put_count("rope.scaling.original_context_length", original)
    # llama.cpp reads yarn_attn_factor for none of these families, but multiplies by this.
    if yarn.magnitude != yarn.gain():
        hparams.put_real(MAGNITUDE, yarn.magnitude / yarn.gain())
    for key, usual in _YARN_RAMP.items():
        value = hparams.real(key, scaling, usual)
        if key in scaling:
            hparams.put_real(f"rope.scaling.yarn_{key}", value)
        if value != usual:
            flag = f"--yarn-{key.replace('_', '-')} {value:g}"
            hparams.note_ignored(f"{key} in the rope scaling", f"run it with {flag}")
    if not scaling.get("truncate", True):
        effect = "its results can differ from the source's"
        hparams.note_ignored("truncate = false in the rope scaling", effect)


def _describe_llama3(hparams: Hyperparameters, scaling: Mapping[str, Any]) -> None:
    """Slow pairs are stretched by the whole factor, fast ones not at all, the rest in between."""
    factor, low, high = (
        hparams.real(key, scaling) for key in ("factor", "low_freq_factor", "high_freq_factor")
    )
    longest = hparams.real("max_position_embeddings")
    original = hparams.real("original_max_position_embeddings", scaling, longest)
    size = hparams.config.count("head_dim")
    turns = original / (2 * math.pi * hparams.real("rope_theta") ** (np.arange(0, size, 2) / size))
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns >= low)
    hparams.computed[DIVISORS] = (1 / ((1 - kept) / factor + kept)).astype(np.float32)
