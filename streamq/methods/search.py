"""Tries several scales for each group, and keeps the one with the least weighted error."""

from collections.abc import Sequence
from dataclasses import replace

from streamq.codecs.packed import Packed
from streamq.errors import InputError
from streamq.importance.estimate import Estimate
from streamq.importance.imatrix_names import ImatrixNames
from streamq.importance.layer_files import VERSION
from streamq.importance.matching import entries_of, from_imatrix, recognized, some, takes_importance
from streamq.methods.method import Inputs, Method, NoImportanceError
from streamq.planning.decisions import Outline
from streamq.planning.rounding import Importance, Rounding
from streamq.planning.settings import RTN, SEARCH, SECOND_SEARCH
from streamq.planning.updates import as_searched, without
from streamq.recipes.recipe import BUDGET
from streamq.targets.target import Decision


class WeightedSearch(Method):
    def serves(self, decision: Decision) -> bool:
        return takes_importance(decision)

    def plan(self, outline: Outline, inputs: Inputs) -> Rounding:
        if inputs.imatrix:
            rounding = from_imatrix(outline, inputs.imatrix, guides_tied_head=True)
        elif outline.settings.imatrix:  # Only to compare a finished output with its source.
            rounding = Rounding(outline.settings)
        else:
            rounding = _from_estimate(outline, inputs.estimates)
        return with_searches(rounding, outline.decisions)


def with_searches(rounding: Rounding, decisions: Sequence[Decision]) -> Rounding:
    settings = rounding.settings
    searched = (d for d in decisions if takes_importance(d) and d.tensor.name not in rounding.tuned)
    # A budget's mix follows from samples of codecs that it may not use.
    has_samples = settings.method == SEARCH and any(r.dialect == BUDGET for r in settings.recipes)
    if not has_samples and all(d.codec.search_version == 1 for d in searched):
        settings = without(settings, SECOND_SEARCH)
    codecs = sorted({d.codec for d in decisions if takes_importance(d)}, key=lambda c: c.name)
    versions = {f"search {c.name}": as_searched(c, settings).search_version for c in codecs}
    # A ggml type's search takes the place of its plain kernel. Others serve every width.
    kernels = len({type(codec) for codec in codecs if isinstance(codec, Packed)})
    if rounding.tuned and SECOND_SEARCH in settings.updates:  # A stage uses the first search.
        kernels += 1
    versions |= rounding.versions
    return replace(rounding, settings=settings, versions=versions, kernels=kernels)


def _from_estimate(outline: Outline, shared: dict[str, Estimate] | None) -> Rounding:
    settings, model, _, decisions = outline
    if not (weighted := [d.tensor for d in decisions if takes_importance(d)]):
        is_idle = any(d.codec.quantizes and not d.is_repack for d in decisions)
        note = f"No codec of this job has a search, so all get the rounding of {RTN}."
        return Rounding(settings, notes=(note,) * is_idle)
    try:
        known = recognized(outline)
    except InputError:
        cause = "it can be estimated only from safetensors of a family that streamq can read"
        raise NoImportanceError(model, cause) from None
    names = ImatrixNames(known)
    estimate = Estimate(known, names)
    if shared is not None:
        estimate = shared.setdefault(estimate.origin, estimate)
        estimate.is_shared = True
    covered = estimate.entries
    entries = entries_of(weighted, names, lambda slot: slot.name if slot.name in covered else None)
    if not entries:
        raise NoImportanceError(model, "the estimate covers none of the tensors to quantize")
    importance = Importance(estimate, entries)
    missing = [tensor.name for tensor in weighted if not importance.covers(tensor.weights[0])]
    rest = f" The rest get the reference rounding: {some(missing)}." if missing else ""
    note = (
        f"Importance estimated from the weights guides {len(weighted) - len(missing):,} of the "
        f"{len(weighted):,} tensors that can use it.{rest}"
    )
    versions = {"the estimate": VERSION}
    return Rounding(settings, importance, versions, driver_bytes=estimate.memory(), notes=(note,))


METHOD = WeightedSearch()
