"""Measures the mean square of every matrix's input, and writes it as an importance matrix."""

import json
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import transformers
from torch import Tensor

from streamq.containers.checksums import checksum
from streamq.engine.stage import KeptWorkspace, Stage, Workspace
from streamq.errors import InputError
from streamq.families.matching import Spelling, place
from streamq.forward.forward_pass import ForwardPass, PassProgress, Tokens
from streamq.importance.calibration_work import CalibrationWork, stage_name
from streamq.importance.coverage import coverage_of
from streamq.importance.imatrix_formats import MeasuredEntry, write_imatrix
from streamq.importance.imatrix_names import ImatrixNames
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight, WeightValues

_OUTER = "outer"


class _Sums:
    """An observer of the matrices of one layer, or of those outside the layers."""

    def __init__(self, model: Model, names: ImatrixNames) -> None:
        self._model, self._names = model, names
        self._entries: dict[str, MeasuredEntry] = {}

    def __call__(self, weight: Weight, inputs: Tensor) -> None:
        if not (slot := self._names.slot_of(weight)):
            return
        if slot.name not in self._entries:
            empty = np.zeros((slot.matrices, slot.columns), np.float32)
            self._entries[slot.name] = MeasuredEntry(slot.name, empty, empty[:, 0].copy())
        # A stack of matrices has an input for each; the strided parts of one matrix share its own.
        matrices = math.prod(weight.shape[:-2])
        inputs = inputs.reshape(-1, 1 if self._is_part(weight) else matrices, slot.columns)
        entry, own = self._entries[slot.name], slice(slot.first, slot.first + matrices)
        entry.sums[own] += inputs.square().sum(0).numpy()
        entry.counts[own] += len(inputs)

    def _is_part(self, weight: Weight) -> bool:
        """In transformers' layout, which an MLX source does not have."""
        config, spec = self._model.config, weight.spec
        assert config
        return bool(spec.view and place(config, spec, Spelling.OWN, weight.layer).strides)

    def checked(self, workspace: Workspace) -> Iterator[MeasuredEntry]:
        checkpoint = self._model.checkpoint
        workspace.check()
        for entry in self._entries.values():
            if not np.isfinite(entry.sums).all():
                raise InputError(
                    f"{checkpoint.source.locate()} gives {entry.name} inputs that are "
                    "NaN or infinite. Check its weights and its config."
                )
            yield entry


def name_for(model: Model, tokens: Tokens) -> str:
    """The stage's, which is a fingerprint of all that decides its result."""
    checkpoint = model.checkpoint
    facts = [
        checkpoint.config,
        {name: entry.stamp for name, entry in checkpoint.weight_files.items()},
        [model.family_name, len(model.weights), transformers.__version__],
        [tokens.shape, checksum(tokens.tobytes())],
    ]
    return stage_name(checksum(json.dumps(facts, sort_keys=True).encode()))


def sums_bytes(model: Model) -> int:
    """Of the largest layer, with room to save them."""
    columns: Counter[int | None] = Counter()
    for weight in model.weights:
        columns[weight.layer] += math.prod(weight.shape[:-2]) * weight.shape[-1]
    return 2 * 4 * max(columns.values())


class CalibrationStage(Stage):
    """It resumes by layer, and ends by publishing the imatrix as its workspace's output."""

    layers_resumed = entries = 0

    def __init__(
        self, forward: ForwardPass, values: WeightValues, dataset: str, restart: bool
    ) -> None:
        self._forward, self._values, self._dataset, self._restart = (
            forward,
            values,
            dataset,
            restart,
        )
        self.name = name_for(forward.model, forward.tokens)
        self.warnings: list[str] = []

    def run(self, workspace: Workspace) -> None:
        assert isinstance(workspace, KeptWorkspace)
        work = CalibrationWork(workspace, self._restart)
        try:
            self._measure(workspace, work)
        finally:
            work.discard_if_idle()

    def _measure(self, workspace: Workspace, work: CalibrationWork) -> None:
        forward, values = self._forward, self._values
        names = ImatrixNames(forward.model)
        outer = _Sums(forward.model, names)
        states, calls = forward.start(values, outer)
        done = work.restore_states(forward, states)
        if done is None:
            self.warnings.append("The saved progress was damaged, so the pass began again.")
        self.layers_resumed = done or 0
        shown = PassProgress(forward, "calibrate", workspace.runner.progress, self.layers_resumed)
        shared_at_first = calls[0][-1].shared_entries
        for layer in forward.layers[self.layers_resumed :]:
            sums = _Sums(forward.model, names)
            forward.advance(layer, values, states, calls, sums)
            work.save_sums(str(layer.index), sums.checked(workspace))
            # Once a layer has left its keys for later ones, hidden states are not enough to resume.
            if calls[0][-1].shared_entries == shared_at_first:
                work.save_states(layer.index + 1, states)
            shown.after(layer)
        forward.finish(values, states)
        for inputs in states:
            outer(forward.ends.head, inputs)
        work.save_sums(_OUTER, outer.checked(workspace))
        self._publish(names, work)
        shown.finish()

    def _publish(self, names: ImatrixNames, work: CalibrationWork) -> None:
        forward = self._forward

        def entries() -> Iterator[MeasuredEntry]:
            for stage in (_OUTER, *(str(layer.index) for layer in forward.layers)):
                yield from work.sums(stage)

        shapes, counts = {}, {}
        for entry in entries():
            shapes[entry.name], counts[entry.name] = entry.sums.shape, entry.counts.astype(int)
        with work.publishing() as stream:
            write_imatrix(stream, shapes, entries(), self._dataset, forward.tokens.shape)
        self.entries = len(shapes)
        routed = {
            w.layer or 0: slot for w, slot in names.weights if w.spec.role is Role.EXPERT_DOWN
        }
        self.coverage = coverage_of({n: counts[slot.name].tolist() for n, slot in routed.items()})
        if self.coverage and self.coverage.unreached:
            idle = self.coverage.experts - self.coverage.reached
            self.warnings.append(
                f"{idle:,} expert(s) got no token, so all their columns count alike. "
                "More --tokens, or a more varied text, may reach them."
            )
        unmeasured = {
            slot.name: None
            for weight, slot in names.weights
            if slot.name not in shapes and weight.spec.role not in (Role.EMBEDDING, Role.PARAMETER)
        }
        if unmeasured:
            self.warnings.append(
                f"{len(unmeasured):,} tensor(s), such as {next(iter(unmeasured))}, have no entry: "
                "transformers does not multiply by them in that form."
            )
