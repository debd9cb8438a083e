"""The output's tensors, each with all that the page says about it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from streamq.engine.state.manifest import Manifest, MeasuredError, OutputRecord, SourceRecord
from streamq.models.roles import Role
from streamq.report.naming import Roles, expert_of, layer_of

Layer = tuple[bool, int]
Key = TypeVar("Key")


class Entry(NamedTuple):
    name: str
    role: Role
    layer: Layer | None
    codec: str
    weights: int
    size: int
    error: MeasuredError | None  # None if it is not quantized.
    experts: dict[int, float]  # The relative error of each, where that is known.
    reason: str
    is_fallback: bool


class Sum(NamedTuple):
    weights: int
    size: int
    error: float | None  # Relative, over the quantized tensors.

    @property
    def bits(self) -> float:
        return 8 * self.size / max(1, self.weights)


def entries_of(manifest: Manifest) -> list[Entry]:
    roles = Roles(manifest)
    sources: dict[str, list[SourceRecord]] = defaultdict(list)
    for record in manifest.tensors:
        for name in record.outputs:
            sources[name].append(record)
    return [_entry(output, sources[output.name], roles) for output in manifest.outputs]


def _entry(output: OutputRecord, sources: list[SourceRecord], roles: Roles) -> Entry:
    reason = sources[0].reason if sources else ""
    fallback = output.fallback or _unflagged_fallback(output, reason)
    return Entry(
        output.name,
        roles.of(output.name, output.shape),
        layer_of(output.name),
        output.codec,
        math.prod(output.shape),
        output.size,
        output.error if output.is_quantized else None,
        _expert_errors(output, sources) if output.is_quantized else {},
        fallback or reason,
        bool(fallback),
    )


def _unflagged_fallback(output: OutputRecord, reason: str) -> str | None:
    """Older manifests mark none, but their reasons give away rows that did not fit."""
    starts = f"rows of {output.columns} do not divide", "it is joined with a tensor whose"
    return next((part for part in reason.split("; ") if part.startswith(starts)), None)


def _expert_errors(output: OutputRecord, sources: list[SourceRecord]) -> dict[int, float]:
    if output.expert_errors:
        return dict(enumerate(output.expert_errors))
    if (expert := expert_of(output.name)) is not None:
        return {expert: output.error.relative}
    return {
        expert: source.error.relative
        for source in sources
        if source.error and (expert := expert_of(source.name)) is not None
    }


def total(entries: Sequence[Entry]) -> Sum:
    errors = [(entry.error, entry.weights) for entry in entries if entry.error]
    lost = energy = 0.0
    for error, count in errors:
        if error.relative > 0:  # A repacked tensor loses nothing, and its norm is not recorded.
            typical = error.rmse / error.relative
            lost += error.rmse * error.rmse * count
            energy += typical * typical * count
    relative = math.sqrt(lost / energy) if 0 < energy < math.inf else 0.0
    size = sum(entry.size for entry in entries)
    return Sum(sum(entry.weights for entry in entries), size, relative if errors else None)


def grouped(entries: Iterable[Entry], key: Callable[[Entry], Key]) -> dict[Key, list[Entry]]:
    groups: dict[Key, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return dict(groups)
