"""The stage that tunes, and resumes by layer. It imports torch only for a job that has a text."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from streamq.codecs.packed import Packed
from streamq.containers.folder import Folder
from streamq.containers.local_folder import LocalFolder
from streamq.engine.chosen_parts import ChosenMatrix, ChosenParts, checked_source
from streamq.engine.conversion import Conversion
from streamq.engine.makers import Encode, Maker
from streamq.engine.runners.resources import Resources
from streamq.engine.stage import KeptWorkspace, Stage, Workspace
from streamq.engine.state.receipt import Receipt
from streamq.models.weights import Model
from streamq.planning.memory import PROGRAM, MemoryNeeds
from streamq.planning.rounding import Rounding, key_of


@dataclass(frozen=True, eq=False, kw_only=True)
class TunedRounding(Rounding):
    model: Model
    tokens: NDArray[np.int64] | None


class TuningStage(Stage):
    name = "tuning"
    _parts: ChosenParts | None = None

    def __init__(self, work: Conversion) -> None:
        rounding = work.plan.rounding
        assert isinstance(rounding, TunedRounding)
        self._work, self._rounding = work, rounding
        known = {key_of(weight): weight for weight in rounding.model.weights}
        layers = defaultdict(list)
        for decision, weight, numbers in work.plan.pieces_by_weight():
            if decision.tensor.name in rounding.tuned:
                own = known[key_of(weight)]
                codec = decision.codec.for_matrix(own.shape[-1], None)
                assert own.layer is not None and isinstance(codec, Packed)
                layers[own.layer].append(ChosenMatrix(own, codec, numbers))
        self._layers = dict(sorted(layers.items()))
        self.unrepeatable = {n for own in layers.values() for m in own for n in m.numbers}
        self.disk_bytes = sum(t.size for t in work.layout.tensors if t.name in rounding.tuned)

    def fit(
        self, needs: MemoryNeeds, resources: Resources, output: Folder
    ) -> tuple[MemoryNeeds, Resources]:
        from streamq.methods.tune.model import ModelTuner

        cap, rounding = resources.cap(), self._rounding
        assert rounding.tokens is not None and rounding.settings.tuning
        self._tuner = ModelTuner(
            rounding.model,
            rounding.tokens,
            rounding.settings.tuning,
            self._layers,
            cap,
            needs.peak(1) - PROGRAM,  # That much of the job's need is there already.
            threads=None if resources.is_cluster else resources.workers,
            spill_folder=output.root if isinstance(output, LocalFolder) else None,
        )
        self.warnings = self._tuner.warnings
        if not resources.is_cluster:  # The default cap follows what is free, so it is taken once.
            resources = replace(resources, memory=cap)
        # torch stays in the driver while it writes, and its allocator may keep what tuning took.
        bookkeeping = needs.bookkeeping + self._tuner.peak - needs.peak(1)
        return replace(needs, bookkeeping=bookkeeping), resources

    def run(self, workspace: Workspace) -> None:
        assert isinstance(workspace, KeptWorkspace)
        source = checked_source(self._work, workspace)
        self._parts = ChosenParts(workspace, self._work.layout, self._layers, source)
        meter = self._parts.meter(self.name)
        if self._parts.remaining:
            self._tuner(self._parts, meter)
        assert self._parts.pieces.keys() == self.unrepeatable

    def maker(self, number: int, encode: Encode) -> Maker | None:
        return self._parts.maker(number, encode) if self._parts else None

    def outdates(self, receipt: Receipt) -> bool:
        return self._parts is not None and self._parts.outdates(receipt)
