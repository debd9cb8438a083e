"""Ties importance, measured or estimated, to a plan's tensors, and says how much it covers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from streamq.errors import InputError
from streamq.families.recognition import recognize
from streamq.importance.coverage import estimated_names
from streamq.importance.imatrix import Imatrix, ImatrixRow
from streamq.importance.imatrix_names import ImatrixNames, Slot
from streamq.models.roles import Role
from streamq.models.weights import Model, TargetTensor
from streamq.planning.settings import RTN, SEARCH, Settings
from streamq.recipes.number_sets import fold
from streamq.targets.target import Decision

_Row = TypeVar("_Row")
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


class EstimatedRow(NamedTuple):
    name: str
    matrix: int


@dataclass(frozen=True)
class Importance:
    # By tensor, one for each matrix of each of its weights.
    rows: Mapping[str, Sequence[ImatrixRow | EstimatedRow]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    estimated_from: Model | None = None


class NoImportanceError(InputError):
    def __init__(self, model: Model, cause: str) -> None:
        super().__init__(
            f"--method {SEARCH} has no importance for {model.checkpoint.source.locate()}: "
            f"{cause}. Give --imatrix, or --method {RTN}."
        )
        self.cause = cause


def is_searchable(decision: Decision) -> bool:
    return (
        decision.codec.takes_importance
        and len(decision.tensor.shape) > 1
        and not (decision.tensor.refusal or decision.is_repack)
    )


def plan_estimate(settings: Settings, model: Model, decisions: Sequence[Decision]) -> Importance:
    if not (weighted := [d.tensor for d in decisions if is_searchable(d)]):
        is_idle = any(d.codec.quantizes and not d.is_repack for d in decisions)
        note = f"No codec of this job has a search, so all get the rounding of {RTN}."
        return Importance(notes=(note,) * is_idle)
    try:
        known = _recognized(settings, model)
    except InputError:
        cause = "it can be estimated only from safetensors of a family that streamq can read"
        raise NoImportanceError(model, cause) from None
    estimated = estimated_names(known)

    def entry(slot: Slot) -> list[EstimatedRow] | None:
        if slot.name not in estimated:
            return None
        return [EstimatedRow(slot.name, matrix) for matrix in range(slot.matrices)]

    if not (rows := _by_slot(ImatrixNames(known), weighted, entry)):
        raise NoImportanceError(model, "the estimate covers none of the tensors to quantize")
    missing = [tensor.name for tensor in weighted if tensor.name not in rows]
    rest = f" The rest get the reference rounding: {_some(missing)}." if missing else ""
    note = (
        f"Importance estimated from the weights guides {len(rows):,} of the {len(weighted):,} "
        f"tensors that can use it.{rest}"
    )
    return Importance(rows, (note,), (), known)


def match_imatrix(
    imatrix: Imatrix, settings: Settings, model: Model, decisions: Sequence[Decision]
) -> Importance:
    matrices = [d.tensor for d in decisions if len(d.tensor.shape) > 1 and not d.tensor.refusal]
    is_tied = settings.method != RTN and all(d.tensor.role is not Role.HEAD for d in decisions)

    def entry(slot: Slot) -> list[ImatrixRow] | None:
        # llama-imatrix has no name but the head's for an embedding that serves as one.
        is_head = is_tied and slot.name == _EMBEDDING and _EMBEDDING not in imatrix.entries
        return imatrix.rows(_HEAD if is_head else slot.name, slot.matrices, slot.columns)

    if settings.to == "gguf":
        found = {t.name: own for t in matrices if (own := _by_own_name(t, entry))}
    else:
        found = _by_slot(ImatrixNames(_recognized(settings, model)), matrices, entry)
    if not found:
        raise InputError(
            f"{imatrix.path} has an entry for none of this model's tensors. Give one that "
            "`streamq calibrate` or llama-imatrix made from this model."
        )
    weighted = [d.tensor for d in decisions if is_searchable(d)]
    rows = {tensor.name: found[tensor.name] for tensor in weighted if tensor.name in found}
    warnings = []
    # llama-imatrix does not measure the embedding, nor by default the head.
    outer = (Role.EMBEDDING, Role.HEAD)
    if missing := [t.name for t in weighted if t.name not in rows and t.role not in outer]:
        warnings.append(
            f"The imatrix has no entry for {len(missing):,} tensor(s), which are quantized "
            f"without it: {_some(missing)}."
        )
    if unseen := {name: n for name, own in rows.items() if (n := sum(r.neutral for r in own))}:
        warnings.append(
            f"The imatrix never saw {sum(unseen.values()):,} of "
            f"{sum(map(len, found.values())):,} matrices, which get neutral weights; they are in "
            f"{_some(list(unseen))}."
        )
    note = f"The imatrix guides {len(rows):,} of the {len(weighted):,} tensors that can use one."
    return Importance(rows, (note,), tuple(warnings))


def _recognized(settings: Settings, model: Model) -> Model:
    """Some targets read a checkpoint by its names alone, or rearrange what they recognize."""
    if type(model) is Model and model.config:
        return model
    return recognize(model.checkpoint, settings.family)


def _by_slot(
    names: ImatrixNames,
    tensors: Sequence[TargetTensor],
    entry: Callable[[Slot], list[_Row] | None],
) -> dict[str, list[_Row]]:
    entries: dict[str, list[_Row] | None] = {}

    def rows_of(tensor: TargetTensor) -> list[_Row] | None:
        rows = []
        for weight in tensor.weights:
            if not (slot := names.slot_of(weight)):
                return None
            if slot.name not in entries:
                entries[slot.name] = entry(slot)
            if not (whole := entries[slot.name]):
                return None
            rows += whole[slot.first : slot.first + math.prod(weight.shape[:-2])]
        return rows

    return {tensor.name: rows for tensor in tensors if (rows := rows_of(tensor))}


def _by_own_name(tensor: TargetTensor, entry: Callable[[Slot], list[_Row] | None]) -> list[_Row]:
    whole = entry(Slot(tensor.name, 0, math.prod(tensor.shape[:-2]), tensor.shape[-1]))
    return [row for row in whole or () for _ in range(tensor.halves)]


def _some(names: Sequence[str]) -> str:
    return ", ".join(fold(names)[:3])
