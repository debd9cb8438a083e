"""Turns a plan and its receipts into a manifest. Sums run in piece order, so they never vary."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import msgspec

from streamq.codecs.copy import COPY
from streamq.containers.checksums import combined_checksum
from streamq.containers.safetensors_file import StoredTensor
from streamq.engine.state.manifest import (
    CodecRecord,
    FileRecord,
    Manifest,
    MeasuredError,
    OutputRecord,
    SourceRecord,
)
from streamq.engine.state.receipt import Receipts
from streamq.planning.plan import Plan
from streamq.targets.target import Decision
from streamq.version import __version__

_Uses = list[tuple[Decision, range]]  # The decisions that a source tensor feeds, with its pieces.


def _uses(plan: Plan) -> dict[str, _Uses]:
    uses: dict[str, _Uses] = defaultdict(list)
    for decision, weight, numbers in plan.pieces_by_weight():
        uses[weight.stored.name].append((decision, numbers))
    return uses


def _checksum(uses: _Uses, read: Callable[[int], Sequence[str | None]]) -> str:
    return combined_checksum(read(number)[0] or "" for _, numbers in uses for number in numbers)


def source_checksums(plan: Plan, read: Callable[[int], Sequence[str | None]]) -> dict[str, str]:
    return {name: _checksum(uses, read) for name, uses in _uses(plan).items()}


def _error(receipts: Receipts, numbers: Iterable[int], count: int) -> MeasuredError:
    chosen = [receipts[number] for number in numbers]
    squared_error = math.fsum(receipt.squared_error for receipt in chosen)
    return MeasuredError.of(squared_error, math.fsum(r.squared_values for r in chosen), count)


def _source_record(stored: StoredTensor, uses: _Uses, receipts: Receipts) -> SourceRecord:
    decisions = {decision.tensor.name: decision for decision, _ in uses}
    numbers = (number for _, numbers in uses for number in numbers)
    return SourceRecord(
        stored.name,
        stored.dtype,
        stored.shape,
        status="copied" if all(d.codec == COPY for d in decisions.values()) else "quantized",
        codec=", ".join(dict.fromkeys(d.codec.name for d in decisions.values())),
        reason="; ".join(dict.fromkeys(d.reason for d in decisions.values())),
        outputs=tuple(decisions),
        checksum=_checksum(uses, lambda number: receipts[number].read),
        error=_error(receipts, numbers, math.prod(stored.shape)),
    )


def _dropped_record(stored: StoredTensor, reason: str) -> SourceRecord:
    return SourceRecord(
        stored.name, stored.dtype, stored.shape, "dropped", None, reason, (), None, None
    )


def build_manifest(plan: Plan, receipts: Receipts, files: list[FileRecord]) -> Manifest:
    model, layout = plan.model, plan.layout
    stored = model.checkpoint.tensors
    tensors = [_source_record(stored[name], uses, receipts) for name, uses in _uses(plan).items()]
    tensors += [_dropped_record(stored[name], why) for name, why in sorted(model.dropped.items())]
    assert len(tensors) == len(stored), "a source tensor is unaccounted for"
    outputs = [
        OutputRecord(
            **msgspec.structs.asdict(tensor),
            checksums=[receipts[number].wrote for number in layout.numbers(index)],
            error=_error(receipts, layout.numbers(index), math.prod(tensor.shape)),
        )
        for index, tensor in enumerate(layout.tensors)
    ]
    quantized = sum(math.prod(t.shape) for t in layout.tensors if t.codec != COPY.name)
    codecs = sorted({decision.codec for decision in plan.decisions}, key=lambda codec: codec.name)
    return Manifest(
        streamq=__version__,
        fingerprint=plan.fingerprint,
        identity=plan.identity,
        settings=plan.settings,
        family=model.family_name,
        hub=model.checkpoint.source.hub_commit,
        codecs={codec.name: CodecRecord(codec.version, codec.description) for codec in codecs},
        error=_error(receipts, range(layout.piece_count), quantized),
        files=files,
        tensors=tensors,
        outputs=outputs,
    )
