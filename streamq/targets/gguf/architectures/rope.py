"""Rope scaling as transformers reads it, in llama.cpp's keys or its table of divisors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamq.containers.gguf_values import string
from streamq.models.respelling import rope_kind
from streamq.targets.gguf.architectures.sheet import Sheet

DIVISORS = "rope_freqs.weight"  # Each pair's frequency is divided by its entry.
MAGNITUDE = "rope.scaling.attn_factor"
_YARN_RAMP = {"beta_fast": 32.0, "beta_slow": 1.0}


class Yarn(NamedTuple):
    factor: float
    magnitude: float  # What the rotated queries and keys are multiplied by.

    def gain(self, weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(self.factor)


def describe_rope(sheet: Sheet, supported: Sequence[str]) -> None:
    values = sheet.config.values
    scaling = values["rope_scaling"] or {}
    for place in (values, scaling, values.get("rope_parameters") or {}):
        if place.get("partial_rotary_factor") not in (None, 1):
            raise sheet.refusal(f"partial_rotary_factor = {place['partial_rotary_factor']!r:.60}")
    kind = rope_kind(scaling)
    if kind not in ("default", *supported):
        raise sheet.refusal(f"rope scaling of type {kind!r:.60}")
    if kind == "dynamic":
        effect = "its results differ from the source's beyond max_position_embeddings"
        sheet.note_ignored("dynamic rope scaling", effect)
    elif kind == "linear":
        sheet.keys["rope.scaling.type"] = string("linear")
        sheet.put_real("rope.scaling.factor", sheet.real("factor", scaling))
    elif kind == "llama3":
        _describe_llama3(sheet, scaling)
    elif yarn := yarn_of(sheet):
        _describe_yarn(sheet, scaling, yarn)


def yarn_of(sheet: Sheet) -> Yarn | None:
    scaling = sheet.config.values["rope_scaling"] or {}
    if rope_kind(scaling) != "yarn":
        return None
    original = sheet.real("original_max_position_embeddings", scaling)
    factor = sheet.real("factor", scaling, sheet.real("max_position_embeddings") / original)
    if factor == 1 and scaling.get("attention_factor") in (None, 1):
        return None
    if factor <= 1:
        raise sheet.refusal(f"a YaRN factor of {factor:g}")
    gain = Yarn(factor, 1).gain
    own, shared = (sheet.real(key, scaling, 0.0) for key in ("mscale", "mscale_all_dim"))
    usual = gain(own) / gain(shared) if own and shared else gain()
    return Yarn(factor, sheet.real("attention_factor", scaling, usual))


def _describe_yarn(sheet: Sheet, scaling: Mapping[str, Any], yarn: Yarn) -> None:
    sheet.keys["rope.scaling.type"] = string("yarn")
    sheet.put_real("rope.scaling.factor", yarn.factor)
    original = int(sheet.real("original_max_position_embeddings", scaling))
    sheet.put_count("rope.scaling.original_context_length", original)
    # llama.cpp reads yarn_attn_factor for none of these families, but multiplies by this.
    if yarn.magnitude != yarn.gain():
        sheet.put_real(MAGNITUDE, yarn.magnitude / yarn.gain())
    for key, usual in _YARN_RAMP.items():
        value = sheet.real(key, scaling, usual)
        if key in scaling:
            sheet.put_real(f"rope.scaling.yarn_{key}", value)
        if value != usual:
            flag = f"--yarn-{key.replace('_', '-')} {value:g}"
            sheet.note_ignored(f"{key} in the rope scaling", f"run it with {flag}")
    if not scaling.get("truncate", True):
        effect = "its results can differ from the source's"
        sheet.note_ignored("truncate = false in the rope scaling", effect)


def _describe_llama3(sheet: Sheet, scaling: Mapping[str, Any]) -> None:
    """Slow pairs are stretched by the whole factor, fast ones not at all, the rest in between."""
    factor, low, high = (
        sheet.real(key, scaling) for key in ("factor", "low_freq_factor", "high_freq_factor")
    )
    longest = sheet.real("max_position_embeddings")
    original = sheet.real("original_max_position_embeddings", scaling, longest)
    size = sheet.config.count("head_dim")
    turns = original / (2 * math.pi * sheet.real("rope_theta") ** (np.arange(0, size, 2) / size))
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns >= low)
    sheet.computed[DIVISORS] = (1 / ((1 - kept) / factor + kept)).astype(np.float32)
