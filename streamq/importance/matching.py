"""Finds each source weight's entry in an imatrix or an estimate, and says how many have one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from streamq.errors import InputError
from streamq.families.gguf_architecture import is_newer
from streamq.families.recognition import recognize
from streamq.importance.imatrix import Imatrix
from streamq.importance.imatrix_names import ImatrixNames, ImatrixSlot, with_same_input
from streamq.models.roles import Role
from streamq.models.weights import Model, TargetTensor
from streamq.planning.decisions import Outline
from streamq.planning.rounding import Importance, Rounding, WeightKey, key_of
from streamq.planning.settings import SHARED_IMPORTANCE
from streamq.planning.updates import without
from streamq.recipes.patterns import fold
from streamq.targets.target import Decision

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_UNMEASURED = (Role.EMBEDDING, Role.HEAD)  # By llama-imatrix, unless it is asked for the head.


def takes_importance(decision: Decision) -> bool:
    return (
        decision.codec.takes_importance
        and len(decision.tensor.shape) > 1
        and not (decision.tensor.refusal or decision.is_repack)
    )


def recognized(outline: Outline) -> Model:
    """Some targets read a checkpoint by its names alone, or rearrange what they recognize."""
    if type(model := outline.model) is Model and model.config:
        return model
    return recognize(model.checkpoint, outline.settings.family)


def entries_of(
    tensors: Sequence[TargetTensor],
    names: ImatrixNames | None,
    entry: Callable[[ImatrixSlot], str | None],
) -> dict[WeightKey, tuple[str, int]]:
    """For the tensors whose weights all have an entry. With no `names`, they have llama.cpp's."""
    entries: dict[WeightKey, tuple[str, int]] = {}
    for tensor in tensors:
        slots = map(names.slot_of, tensor.weights) if names else _own_slots(tensor)
        found = [(name, slot.first) for slot in slots if slot and (name := entry(slot))]
        if len(found) == len(tensor.weights):
            entries.update(zip(map(key_of, tensor.weights), found, strict=True))
    return entries


def _own_slots(tensor: TargetTensor) -> list[ImatrixSlot]:
    whole = ImatrixSlot(tensor.name, 0, math.prod(tensor.shape[:-2]), tensor.shape[-1])
    each = math.prod(tensor.weights[0].shape[:-2])
    each *= tensor.stacked  # Blocks of rows are of one matrix.
    return [whole._replace(first=n // tensor.halves * each) for n in range(len(tensor.weights))]


def from_imatrix(outline: Outline, imatrix: Imatrix, guides_tied_head: bool) -> Rounding:
    settings, _, _, decisions = outline
    is_tied = guides_tied_head and all(d.tensor.role is not Role.HEAD for d in decisions)
    unseen: dict[str, list[bool]] = {}
    borrowers: set[str] = set()

    def lender(slot: ImatrixSlot) -> str | None:
        if slot.name in imatrix.entries or SHARED_IMPORTANCE not in settings.updates:
            return None
        others = with_same_input(slot.name)
        return next((n for n in others if imatrix.fits(n, slot.matrices, slot.columns)), None)

    def entry(slot: ImatrixSlot) -> str | None:
        # llama-imatrix has no name but the head's for an embedding that serves as one.
        is_head = is_tied and slot.name == _EMBEDDING and _EMBEDDING not in imatrix.entries
        name = _HEAD if is_head else slot.name
        if lent := lender(slot):
            borrowers.add(name)
            name = lent
        if name not in unseen:
            unseen[name] = imatrix.unseen(name, slot.matrices, slot.columns)
        return name if unseen[name] else None

    matrices = [d.tensor for d in decisions if len(d.tensor.shape) > 1 and not d.tensor.refusal]
    names = None if settings.to == "gguf" else ImatrixNames(recognized(outline))
    found = entries_of(matrices, names, entry)
    as_in_gguf = frozenset(() if names else (name for name, _ in found.values()))
    lacking = [
        t for t in matrices if t.role not in _UNMEASURED and key_of(t.weights[0]) not in found
    ]
    for older in _older_names(outline) if lacking else ():
        found = entries_of(lacking, older, entry) | found
    if lacking and not found:
        raise InputError(
            f"{imatrix.path} has an entry for none of this model's tensors. Give one that "
            "`streamq calibrate` or llama-imatrix made from this model."
        )

    def unseen_in(tensor: TargetTensor) -> list[bool]:
        return [
            is_unseen
            for weight in tensor.weights
            if (own := found.get(key_of(weight)))
            for is_unseen in unseen[own[0]][own[1] : own[1] + math.prod(weight.shape[:-2])]
        ]

    weighted = [d.tensor for d in decisions if takes_importance(d)]
    keys = (key_of(weight) for tensor in weighted for weight in tensor.weights)
    used = {key: found[key] for key in keys if key in found}
    importance = Importance(imatrix, used, as_in_gguf, is_measured=True)
    missing, warnings = [t for t in weighted if not importance.covers(t.weights[0])], []
    if inner := [t.name for t in missing if t.role not in _UNMEASURED]:
        warnings.append(
            f"The imatrix has no entry for {len(inner):,} tensor(s), which are quantized "
            f"without it: {some(inner)}."
        )
    if neutral := {t.name: count for t in weighted if (count := sum(unseen_in(t)))}:
        warnings.append(
            f"The imatrix never saw {sum(neutral.values()):,} of "
            f"{sum(len(unseen_in(t)) for t in matrices):,} matrices, which get neutral weights; "
            f"they are in {some(list(neutral))}."
        )
    note = (
        f"The imatrix guides {len(weighted) - len(missing):,} of the {len(weighted):,} tensors "
        "that can use one."
    )
    if borrowers:
        note += (
            f" It lacks {len(borrowers):,} entries, such as {min(borrowers)}, and those of weights "
            "that read the same input stand in."
        )
    else:
        settings = without(settings, SHARED_IMPORTANCE)
    return Rounding(settings, importance, notes=(note,), warnings=tuple(warnings))


def _older_names(outline: Outline) -> Iterator[ImatrixNames]:
    """Those that `calibrate` gives or once gave, where they are not llama.cpp's."""
    checkpoint = outline.model.checkpoint
    if is_newer(checkpoint) and not checkpoint.has_first_families:
        for source in (checkpoint, replace(checkpoint, has_first_families=True)):
            with suppress(InputError):
                yield ImatrixNames(recognize(source, outline.settings.family))


def some(names: Sequence[str]) -> str:
    return ", ".join(fold(names)[:3])
