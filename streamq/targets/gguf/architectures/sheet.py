"""Collects what a config becomes in GGUF, and checks each number on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamq.containers.gguf_values import Value, f32, i32s, u32
from streamq.errors import InputError
from streamq.models.config import ModelConfig
from streamq.models.respelling import bad_setting

_LARGEST_COUNT = 2**31 - 1
_SMALLEST_REAL, _LARGEST_REAL = 1e-30, 1e30  # Well inside float32.


@dataclass(frozen=True)
class Sheet:
    config: ModelConfig
    keys: dict[str, Value] = field(default_factory=dict)  # Without the architecture's name.
    computed: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    departures: list[str] = field(default_factory=list)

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
        self.departures.append(f"llama.cpp ignores {setting} for {name}, so {effect}.")

    def refusal(self, setting: str) -> InputError:
        return InputError(
            f"{self.config.path}: llama.cpp cannot run {self.config.family.name} with {setting}. "
            "Choose another target with --to."
        )
