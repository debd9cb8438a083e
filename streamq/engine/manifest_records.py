"""Turns a plan and its receipts into a manifest. Sums run in piece order, so they never vary."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from streamq.checkpoints.checkpoint import UNNEEDED
from streamq.checkpoints.packings.packing import stored_parts
from streamq.containers.checksums import combined_checksum
from streamq.containers.safetensors_file import StoredTensor
from streamq.engine.state.manifest import (
    CodecRecord,
    FileRecord,
    Headline,
    MeasuredError,
    OutputRecord,
    SourceRecord,
    encode_manifest,
)
from streamq.engine.state.receipt import Receipts
from streamq.planning.plan import Plan
from streamq.targets.target import Decision
from streamq.version import __version__

_Uses = list[tuple[Decision, range]]  # The decisions that a source tensor feeds, with its pieces.


def _uses(plan: Plan) -> Iterator[tuple[StoredTensor, _Uses]]:
    """Each source tensor as soon as all of it has been seen, so that few are held at once."""
    uses: dict[str, _Uses] = defaultdict(list)
    seen: Counter[str] = Counter()
    for decision, weight, numbers in plan.pieces_by_weight():
        if weight.is_copy:
            continue
        uses[weight.stored.name].append((decision, numbers))
        seen[weight.stored.name] += math.prod(weight.shape)
        if seen[weight.stored.name] == math.prod(weight.stored.shape):
            del seen[weight.stored.name]
            yield weight.stored, uses.pop(weight.stored.name)
    assert not uses, "part of a source tensor is unaccounted for"


def _checksum(uses: _Uses, read: Callable[[int], Sequence[str | None]], part: int) -> str:
    return combined_checksum(read(number)[part] or "" for _, numbers in uses for number in numbers)


def source_checksums(
    plan: Plan, read: Callable[[int], Sequence[str | None]], only: Container[str] | None = None
) -> dict[str, str]:
    return {
        part.name: _checksum(uses, read, index)
        for stored, uses in _uses(plan)
        if only is None or stored.name in only
        for index, part in enumerate(stored_parts(stored))
    }


def _error(receipts: Receipts, numbers: Iterable[int], count: int) -> MeasuredError:
    error = values = 0.0
    for receipt in map(receipts.__getitem__, numbers):
        error, values = error + receipt.squared_error, values + receipt.squared_values
    return MeasuredError.of(error, values, count)


def _expert_errors(decision: Decision, receipts: Receipts, numbers: range) -> tuple[float, ...]:
    if not decision.tensor.stacked or not decision.codec.quantizes:
        return ()
    step = len(numbers) // decision.tensor.shape[0]
    return tuple(_error(receipts, range(n, n + step), 0).relative for n in numbers[::step])


def _source_records(
    stored: StoredTensor, uses: _Uses, receipts: Receipts
) -> Iterator[SourceRecord]:
    """A quantized source's scales have records of their own; the error is on that of its codes."""
    decisions = {decision.tensor.name: decision for decision, _ in uses}
    numbers = (number for _, numbers in uses for number in numbers)
    for index, part in enumerate(stored_parts(stored)):
        yield SourceRecord(
            part.name,
            part.dtype,
            part.shape,
            status="copied"
            if all(not d.codec.quantizes for d in decisions.values())
            else "quantized",
            codec=", ".join(dict.fromkeys(d.codec.name for d in decisions.values())),
            reason="; ".join(dict.fromkeys(d.reason for d in decisions.values())),
            outputs=tuple(decisions),
            checksum=_checksum(uses, lambda number: receipts[number].read, index),
            error=None if index else _error(receipts, numbers, math.prod(stored.shape)),
        )


def _dropped_record(stored: StoredTensor, reason: str) -> SourceRecord:
    return SourceRecord(
        stored.name, stored.dtype, stored.shape, "dropped", None, reason, (), None, None
    )


def _replaced(plan: Plan, receipts: Receipts) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for _, weight, numbers in plan.pieces_by_weight():
        counts[weight.stored.name] += sum(receipts[number].replaced for number in numbers)
    return dict(+counts)


class KeptFigures(NamedTuple):
    """An update reads nothing for the pieces that it keeps, so their records keep their figures."""

    sources: Mapping[str, SourceRecord] = {}
    outputs: Mapping[str, OutputRecord] = {}
    error: MeasuredError | None = None
    outdated_importance: bool | None = None

    def of_source(self, new: SourceRecord) -> SourceRecord:
        old = self.sources.get(new.name)
        return replace(new, checksum=old.checksum, error=old.error) if old else new

    def of_output(self, new: OutputRecord) -> OutputRecord:
        old = self.outputs.get(new.name)
        return replace(new, error=old.error, expert_errors=old.expert_errors) if old else new


_NOTHING_KEPT = KeptFigures()


def build_manifest(
    plan: Plan, receipts: Receipts, files: list[FileRecord], kept: KeptFigures = _NOTHING_KEPT
) -> bytearray:
    model, layout = plan.model, plan.layout
    stored = model.checkpoint.tensors
    tensors = itertools.chain(
        (record for t, uses in _uses(plan) for record in _source_records(t, uses, receipts)),
        (
            _dropped_record(part, why)
            for name, why in sorted(model.dropped.items())
            for part in stored_parts(stored[name])
        ),
        (_dropped_record(t, UNNEEDED) for t in model.checkpoint.unneeded),
    )
    outputs = (
        OutputRecord(
            **msgspec.structs.asdict(tensor),
            checksums=[receipts[number].wrote for number in layout.numbers(index)],
            error=_error(receipts, layout.numbers(index), math.prod(tensor.shape)),
            expert_errors=_expert_errors(decision, receipts, layout.numbers(index)),
            fallback=decision.reason if decision.is_fallback else None,
        )
        for index, (tensor, decision) in enumerate(zip(layout.tensors, plan.decisions, strict=True))
    )
    quantized = sum(math.prod(t.shape) for t in layout.tensors if t.is_quantized)
    codecs = sorted({decision.codec for decision in plan.decisions}, key=lambda codec: codec.name)
    headline = Headline(
        streamq=__version__,
        fingerprint=plan.fingerprint,
        identity=plan.identity,
        settings=plan.settings,
        family=model.family_name,
        hub=model.checkpoint.source.hub_commit,
        codecs={codec.name: CodecRecord(codec.version, codec.description) for codec in codecs},
        error=kept.error or _error(receipts, layout.quantized_pieces(), quantized),
        files=files,
        replaced=_replaced(plan, receipts) if plan.settings.replace_non_finite else None,
        outdated_importance=kept.outdated_importance,
    )
    return encode_manifest(headline, map(kept.of_source, tensors), map(kept.of_output, outputs))
