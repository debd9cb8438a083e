"""Decodes an output and compares it with its source."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as changed

from streamq.checkpoints.checkpoint import UNNEEDED, Checkpoint
from streamq.checkpoints.packings.packing import stored_parts
from streamq.codecs import CODECS
from streamq.codecs.codec import ErrorSums, measure_error
from streamq.codecs.copy import COPY
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import Bytes, narrow, widen
from streamq.containers.folder import Folder
from streamq.engine.conversion import Conversion, changed_tensor
from streamq.engine.makers import Encode, Piece
from streamq.engine.runners.runner import Runner
from streamq.engine.state.manifest import Manifest, MeasuredError, OutputRecord
from streamq.engine.stores.finished import Finished
from streamq.engine.tasks import read_pieces
from streamq.errors import InputError
from streamq.planning.layout import Layout
from streamq.planning.plan import Plan, activation_scales_of, global_scales_of


class Comparison(NamedTuple):
    source_differences: list[str]
    wrong_tensors: list[str]  # Intact, and of this source, yet not what the manifest says.
    relative_error: float | None


def source_behind(manifest: Manifest, checkpoint: Checkpoint) -> Checkpoint:
    """With the leftovers that the job kept, which a later release may rename, drop or refuse."""
    held = (part for tensor in checkpoint.tensors.values() for part in stored_parts(tensor))
    names = {tensor.name for tensor in (*held, *checkpoint.unneeded)}
    if any(record.name not in names for record in manifest.tensors):
        return checkpoint
    unneeded = {record.name for record in manifest.tensors if record.reason == UNNEEDED}
    tensors = {name: t for name, t in checkpoint.tensors.items() if name not in unneeded}
    return replace(checkpoint, tensors=tensors, is_clean=True)


def plan_behind(manifest: Manifest, plan: Plan) -> Plan:
    """The plan's sources in the manifest's layout, which a later release may not choose again."""
    decisions = {decision.tensor.name: decision for decision in plan.decisions}
    ordered = [
        changed(decisions[output.name], codec=CODECS[output.codec])
        for output in manifest.outputs
        if output.name in decisions
    ]
    wanted = [(output.name, output.dtype, output.shape) for output in manifest.outputs]
    found = [(d.tensor.name, d.dtype, d.tensor.shape) for d in ordered]
    if found != wanted or len(ordered) != len(decisions):
        raise InputError(
            f"{plan.model.checkpoint.source.locate()} is not this output's source: its tensors "
            "have other names, dtypes or shapes. Give the model that was quantized."
        )
    if scales := global_scales_of(manifest.outputs):
        plan = plan.with_global_scales(scales)
    if plan.needs_activations:
        plan = plan.with_activation_scales(activation_scales_of(manifest.outputs))
    return replace(plan, decisions=ordered, layout=Layout(manifest.outputs))


class _Compared(NamedTuple):
    piece: Piece
    read: tuple[str, ...]
    sums: ErrorSums


@dataclass(frozen=True)
class _ComparePieces:
    source: Folder
    output: Folder
    pieces: list[Piece]

    def __call__(self) -> list[_Compared]:
        results = []
        inputs = read_pieces(self.source, [piece.reads for piece in self.pieces])
        for piece, data in zip(self.pieces, inputs, strict=True):
            assert isinstance(piece.maker, Encode)
            parts = [self.output.read(slot) for slot in piece.writes]
            sums = _error(piece.maker, data, parts) if parts else ErrorSums()
            results.append(_Compared(piece, tuple(map(checksum, data)), sums))
        return results


def _error(maker: Encode, data: Sequence[Bytes], parts: Sequence[Bytes]) -> ErrorSums:
    codec, values = maker.bound_codec, maker.values(maker.cut, maker.own(data))
    if codec != COPY and not maker.repack:
        return measure_error(values, maker.dtype, codec.decode(parts, maker.dtype))
    if not maker.repack:
        return ErrorSums(0.0 if checksum(parts[0]) == checksum(values) else math.inf)
    dtype = maker.cut.dtype  # What a source decodes to, and so how exactly it is known.
    decoded = widen(narrow(codec.decode(parts, maker.dtype), dtype), dtype)
    miss = np.abs(decoded - widen(values, dtype)).max(initial=0)
    return ErrorSums(0.0 if miss <= 2 * codec.repack_tolerance else math.inf)  # Both are rounded.


def measure_pieces(
    work: Conversion, output: Folder, pieces: Iterable[Piece], runner: Runner
) -> tuple[dict[int, Sequence[str | None]], dict[int, ErrorSums]]:
    """The checksums of what each reads, and the error of what `output` has in its slots."""
    read: dict[int, Sequence[str | None]] = {}
    sums: dict[int, ErrorSums] = {}
    stage = runner.meter("comparing", work.source_bytes)

    def collect(results: list[_Compared]) -> None:
        for piece, checksums, error in results:
            read[piece.number], sums[piece.number] = checksums, error
        stage.advance(sum(result.piece.size for result in results))

    groups = runner.batches(work.source, pieces, lambda piece: piece.size)
    runner.run((_ComparePieces(work.source, output, group) for group in groups), collect)
    return read, sums


def compare(
    finished: Finished, conversion: Conversion, damaged: Container[int], runner: Runner
) -> Comparison:
    """The source of `damaged` pieces is still checked, since a repair relies on it."""
    manifest, store = finished.manifest, finished.store
    pieces = (
        Piece(
            number, *conversion.recipe_for(number), () if number in damaged else store.slots(number)
        )
        for number in conversion.reading_order()
    )
    read, sums = measure_pieces(conversion, store.folder, pieces, runner)
    if unlike := conversion.tensors_unlike(manifest, read):
        return Comparison(list(map(changed_tensor, unlike)), [], None)
    wrong = [
        output.name
        for index, output in enumerate(manifest.outputs)
        if not any(number in damaged for number in store.layout.numbers(index))
        and not agrees(output, [sums[n] for n in store.layout.numbers(index)])
    ]
    total = MeasuredError.of(
        *_total([sums[n] for n in store.layout.quantized_pieces()]), 1
    ).relative
    return Comparison([], wrong, total if math.isfinite(total) else None)


def _total(sums: list[ErrorSums]) -> ErrorSums:
    return ErrorSums(sum(s.squared_error for s in sums), sum(s.squared_values for s in sums))


def agrees(output: OutputRecord, sums: list[ErrorSums]) -> bool:
    recorded, count = output.error, max(1, math.prod(output.shape))
    rmse, size = (math.sqrt(total / count) for total in _total(sums))
    # Kernels sum in float32, where the squares of values under 1e-19 vanish.
    return math.isclose(rmse, recorded.rmse, rel_tol=1e-3, abs_tol=1e-6 * size + 1e-18)
