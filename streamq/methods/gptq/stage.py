"""The stage that rounds with feedback, and resumes by layer. Only a job with a text needs torch."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from msgspec.structs import replace as changed
from numpy.typing import NDArray

from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.engine.chosen_parts import ChosenMatrix, ChosenParts, checked_source
from streamq.engine.conversion import Conversion
from streamq.engine.makers import Encode, Maker
from streamq.engine.runners.machine import usable_cores
from streamq.engine.runners.resources import Resources
from streamq.engine.stage import KeptWorkspace, Stage, Workspace
from streamq.engine.state.receipt import Receipt
from streamq.importance.coverage import coverage_of
from streamq.importance.matching import some
from streamq.methods.gptq.matrices import Matrix, RunWeights, to_round
from streamq.methods.gptq.progress import Progress, load_progress
from streamq.models.weights import Model, Weight
from streamq.planning.memory import PROGRAM, MemoryNeeds
from streamq.planning.rounding import Rounding
from streamq.planning.settings import GPTQ
from streamq.sizes import MiB

_TORCH = 450 * MiB  # With transformers, on a cluster's worker.


@dataclass(frozen=True, eq=False, kw_only=True)
class FeedbackRounding(Rounding):
    model: Model  # As its family reads it, which is how it is run.
    run_weights: RunWeights
    tokens: NDArray[np.int64] | None


class FeedbackStage(Stage):
    name = GPTQ
    _parts: ChosenParts | None = None

    def __init__(self, work: Conversion) -> None:
        rounding = work.plan.rounding
        assert isinstance(rounding, FeedbackRounding)
        self._work, self._rounding = work, rounding
        layers = defaultdict(list)
        for decision, weight, numbers in work.plan.pieces_by_weight():
            if decision.tensor.name in rounding.tuned:
                runs_as = self._runs_as(weight)
                own = changed(weight, expert=runs_as.expert)  # Not every target knows of experts.
                layer = rounding.run_weights.layer_of(runs_as)
                layers[layer].append(ChosenMatrix(own, decision.codec, numbers))
        self._layers = dict(sorted(layers.items()))
        self.unrepeatable = {n for own in layers.values() for m in own for n in m.numbers}
        self.disk_bytes = sum(t.size for t in work.layout.tensors if t.name in rounding.tuned)

    def _runs_as(self, weight: Weight) -> Weight:
        found = self._rounding.run_weights.of(weight)
        assert found
        return found

    def fit(
        self, needs: MemoryNeeds, resources: Resources, output: Folder
    ) -> tuple[MemoryNeeds, Resources]:
        from streamq.methods.gptq.model import ModelRounder

        cap, rounding = resources.cap(), self._rounding
        assert rounding.tokens is not None
        # On a cluster, --workers is about the workers.
        cores = min(usable_cores(), (not resources.is_cluster and resources.workers) or 2**30)
        self._rounder = ModelRounder(
            rounding.model,
            rounding.tokens,
            self._layers,
            cap,
            needs.peak(0) - PROGRAM,  # That much of the job's need is there already.
            cores,
            spill_folder=output.root if isinstance(output, LocalFolder) else None,
        )
        costs, self.warnings = self._rounder.costs, self._rounder.warnings
        self.disk_bytes += costs.disk
        self.core_seconds = costs.core_seconds
        if resources.is_cluster:
            each_task = max(needs.each_task, costs.each_task)
            return replace(needs, program=needs.program + _TORCH, each_task=each_task), resources
        # torch stays in the driver while it writes, and its allocator may keep what the pass took.
        bookkeeping = needs.bookkeeping + max(0, self._rounder.peak - needs.peak(1))
        # The default cap follows what is free, so it is taken once.
        return replace(needs, bookkeeping=bookkeeping), replace(resources, memory=cap)

    def run(self, workspace: Workspace) -> None:
        if self._rounding.tokens is None:  # A repair, whose manifest has all that the pass found.
            return
        assert isinstance(workspace, KeptWorkspace)
        work, source = self._work, checked_source(self._work, workspace)
        # Taking up parts reads them all, so it is done once.
        parts_before = cache(partial(ChosenParts, workspace, work.layout, self._layers, source))
        progress = load_progress(workspace)
        self._parts = parts_before(progress.layer)
        if self._parts.last_record != progress.below:
            progress = Progress()
        if not progress.is_finished:
            progress, self._parts = self._rounder(
                workspace,
                progress,
                parts_before,
                self._matrices_of,
                work.plan.needs_activations,
                bool(work.settings.kv_cache),
            )
        assert self._parts.pieces.keys() == self.unrepeatable
        work.take_activation_peaks(progress.peaks)
        self._report(progress)

    def _matrices_of(self, layer: int) -> list[Matrix]:
        own = self._layers.get(layer, ())
        return [to_round(self._work, matrix, self._runs_as(matrix.weight)) for matrix in own]

    def _report(self, progress: Progress) -> None:
        found = self.coverage = coverage_of(progress.tokens)
        self.warnings = list(self.warnings)
        has_experts = any(m.weight.expert is not None for own in self._layers.values() for m in own)
        if found and found.unreached and has_experts:
            self.warnings.append(
                f"{found.experts - found.reached:,} expert(s) got no token, so their layers' "
                "tokens stood in. More --tokens, or a more varied text, may reach them."
            )
        if progress.unseen:
            self.warnings.append(
                f"{len(progress.unseen):,} tensor(s) got no feedback and no importance, since "
                f"transformers does not multiply by them in that form: {some(progress.unseen)}."
            )

    def maker(self, number: int, encode: Encode) -> Maker | None:
        return self._parts.maker(number, encode) if self._parts else None

    def outdates(self, receipt: Receipt) -> bool:
        return self._parts is not None and self._parts.outdates(receipt)
