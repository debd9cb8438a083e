"""Folds a plan's thousands of tensors into a short table."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from streamq.checkpoints.checkpoint import UNNEEDED
from streamq.containers.dtypes import Shape
from streamq.planning.doubts import doubts
from streamq.planning.explaining import explain
from streamq.planning.layout import Layout
from streamq.planning.messages import plan_notes, recipe_warnings
from streamq.planning.plan import Plan
from streamq.recipes.patterns import template_of
from streamq.results import PlanSummary, TensorGroup
from streamq.targets import TARGETS


class Row(NamedTuple):
    name: str
    shape: Shape
    dtype: str
    size: int
    codec: str | None = None
    reason: str | None = None


class SizeTotals(NamedTuple):
    weights: int
    bits_per_weight: float
    quantized_share: float


def fold(rows: Iterable[Row]) -> list[TensorGroup]:
    counts: Counter[Row] = Counter()
    first_names: dict[Row, str] = {}
    for row in rows:
        kind = row._replace(name=template_of(row.name))
        counts[kind] += 1
        first_names.setdefault(kind, row.name)
    return [
        TensorGroup(
            name=kind.name if count > 1 else first_names[kind],
            count=count,
            shape=list(kind.shape),
            dtype=kind.dtype,
            codec=kind.codec,
            reason=kind.reason,
            weights=count * math.prod(kind.shape),
            bytes=count * kind.size,
        )
        for kind, count in counts.items()
    ]


def totals(layout: Layout) -> SizeTotals:
    """Bits per weight count scales, biases and the tensors left alone."""
    weights = sum(math.prod(tensor.shape) for tensor in layout.tensors)
    quantized = sum(math.prod(t.shape) for t in layout.tensors if t.is_quantized)
    bits = 8 * sum(tensor.size for tensor in layout.tensors)
    return SizeTotals(weights, bits / max(weights, 1), quantized / max(weights, 1))


def plan_warnings(plan: Plan) -> list[str]:
    fallbacks = [
        f"{group.name} ({group.count}): {group.reason}; falling back to {group.codec}."
        for group in fold(_rows(plan, only_fallbacks=True))
    ]
    reasons = Counter(plan.model.dropped.values())
    dropped = [f"Dropped {count:,} tensor(s): {reason}." for reason, count in reasons.items()]
    checkpoint = plan.model.checkpoint
    ignored = [
        f"Ignored {name}, which the index does not name."
        for name in checkpoint.ignored_files
        if name.endswith(".safetensors") and not checkpoint.source.only_file
    ]
    return [
        *checkpoint.source.notes,
        *plan.model.notes,
        *plan.runtime_warnings,
        *doubts(plan.outline),
        *recipe_warnings(plan),
        *fallbacks,
        *dropped,
        *ignored,
    ]


def summarize(
    plan: Plan, disk_bytes: int, peak: int, cap: int, workers: int, explained: str | None
) -> PlanSummary:
    model, checkpoint = plan.model, plan.model.checkpoint
    dropped = [(checkpoint.tensors[name], why) for name, why in model.dropped.items()]
    dropped += ((t, UNNEEDED) for t in checkpoint.unneeded if not t.name.endswith("_shape"))
    return PlanSummary(
        target=plan.settings.to,
        family=model.family_name,
        method=plan.settings.method,
        fingerprint=plan.fingerprint,
        **totals(plan.layout)._asdict(),
        source_bytes=sum(entry.size for entry in checkpoint.weight_files.values()),
        output_bytes=plan.output_bytes,
        disk_bytes=disk_bytes,
        memory_bytes=peak,
        memory_cap_bytes=cap,
        workers=workers,
        pieces=plan.layout.piece_count,
        groups=fold(_rows(plan)),
        fallbacks=fold(_rows(plan, only_fallbacks=True)),
        dropped=fold(Row(t.name, t.shape, t.dtype, t.size, None, why) for t, why in dropped),
        files=[*(file.name for file in plan.files.weights), *plan.file_names],
        ignored_files=sorted(
            {*checkpoint.ignored_files, *checkpoint.side_files}
            - {*plan.side_files, *TARGETS[plan.settings.to].embedded_files(model)}
        ),
        warnings=plan_warnings(plan),
        notes=plan_notes(plan),
        unmatched_rules=plan.selection.unmatched,
        explanations=[] if explained is None else explain(plan, explained),
    )


def _rows(plan: Plan, only_fallbacks: bool = False) -> Iterable[Row]:
    return (
        Row(tensor.name, tensor.shape, tensor.dtype, tensor.size, tensor.codec, decision.reason)
        for tensor, decision in zip(plan.layout.tensors, plan.decisions, strict=True)
        if decision.is_fallback or not only_fallbacks
    )
