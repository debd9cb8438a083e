"""Ties an importance matrix to a plan's tensors, and says how much of the model it covers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from streamq.errors import InputError
from streamq.models.imatrix import Imatrix, ImatrixRow
from streamq.models.roles import Role
from streamq.recipes.number_sets import fold
from streamq.targets.target import Decision


@dataclass(frozen=True)
class Importance:
    rows: dict[str, list[ImatrixRow]] = field(default_factory=dict)  # One for each matrix.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def match_importance(imatrix: Imatrix, decisions: Sequence[Decision]) -> Importance:
    matrices = [d for d in decisions if len(d.tensor.shape) > 1 and not d.tensor.refusal]
    shapes = {d.tensor.name: (math.prod(d.tensor.shape[:-2]), d.tensor.shape[-1]) for d in matrices}
    coverage = imatrix.coverage(shapes)
    if not coverage.covered:
        raise InputError(
            f"{imatrix.path} has an entry for none of this model's tensors. Give one that "
            "llama-imatrix made from this model."
        )
    weighted = [d.tensor for d in matrices if d.codec.takes_importance and not d.is_repack]
    found = {tensor.name: imatrix.rows(tensor.name, *shapes[tensor.name]) for tensor in weighted}
    rows = {name: own for name, own in found.items() if own}
    warnings = []
    # llama-imatrix does not measure the embedding, nor by default the head.
    outer = (Role.EMBEDDING, Role.HEAD)
    if missing := [t.name for t in weighted if t.name not in rows and t.role not in outer]:
        warnings.append(
            f"The imatrix has no entry for {len(missing):,} tensor(s), which are quantized "
            f"without it: {', '.join(fold(missing)[:3])}."
        )
    if unseen := {name: n for name, n in coverage.neutral.items() if name in rows}:
        warnings.append(
            f"The imatrix never saw {sum(map(len, unseen.values())):,} of {coverage.rows:,} "
            f"matrices, which get neutral weights; they are in {', '.join(fold(unseen)[:3])}."
        )
    note = f"The imatrix guides {len(rows):,} of the {len(weighted):,} tensors that can use one."
    return Importance(rows, (note,), tuple(warnings))
