"""The task for one routed expert: it runs on its tokens, and is rounded by what it saw.

Tokens come and go through files in the job's work folder, so a task can run on any worker.
"""

import functools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from streamq.containers.dtypes import Bytes, Floats
from streamq.containers.folder import Folder, Span
from streamq.engine.chosen_parts import ChosenPiece, in_one_file
from streamq.engine.state.job_record import WORK
from streamq.engine.state.lock import Fence
from streamq.forward.activation_peaks import ActivationPeaks
from streamq.forward.devices import use_fast_products
from streamq.forward.experts import Experts
from streamq.forward.memory import release_freed_memory
from streamq.forward.parameters import as_tensor
from streamq.methods.gptq.hessian import Hessian, HessianSum
from streamq.methods.gptq.matrices import Matrix
from streamq.methods.gptq.rounding import pieces_to_round
from streamq.models.weights import Weight, read_values
from streamq.planning.rounding import key_of


def as_bytes(rows: Tensor) -> Bytes:
    """In BF16, as a runtime would pass them."""
    data: Bytes = rows.bfloat16().cpu().contiguous().view(torch.uint8).numpy().ravel()
    return data


def read_rows(folder: Folder, spans: Sequence[Span], width: int) -> Tensor:
    data = np.concatenate([folder.read(span) for span in spans])
    return torch.from_numpy(data).view(torch.bfloat16).view(-1, width).float()


class Tokens(NamedTuple):
    """As many of an expert's as it takes at once."""

    spans: list[Span]
    shares: Floats  # By which the router multiplies each one's output.


class LayerInputs(NamedTuple):
    """Of all the layer's tokens, for experts that have few of their own."""

    hessian: Span
    tokens: float
    sample: Span


class RoundedExpert(NamedTuple):
    number: int
    outputs: list[str]  # A file for each of its `Tokens`.
    pieces: dict[int, ChosenPiece]
    peaks: dict[str, float]


@dataclass(frozen=True)
class RoundExpert:
    number: int
    expert: Experts  # With only this one.
    matrices: list[Matrix]
    tokens: list[Tokens]
    layer: LayerInputs
    source: Folder
    fence: Fence
    results: str  # A subfolder of the output,
    scratch: str  # and another.
    device: torch.device
    finds_peaks: bool

    def __call__(self) -> RoundedExpert:
        self.fence.check()
        output, peaks = self.fence.folder, ActivationPeaks()
        outputs, hessians = self._run(peaks if self.finds_peaks else None)
        down, rounded = key_of(self.expert.each[0].down.weight), dict[int, list[Bytes]]()
        for is_down, hessian in enumerate(hessians):
            own = [matrix for matrix in self.matrices if (matrix.runs_as == down) == is_down]
            rounded |= {t.piece.number: t() for t in pieces_to_round(self.source, own, hessian)}
        places: dict[int, ChosenPiece] = {}
        if rounded:
            file, data, places = in_one_file(rounded)
            self.fence.check()
            output.replace(f"{self.results}/{file}", data, WORK)
            output.sync([f"{self.results}/{file}"])
        return RoundedExpert(self.number, outputs, places, peaks.found)

    def _run(self, peaks: ActivationPeaks | None) -> tuple[list[str], list[Hessian]]:
        """Gives the Hessians of its inputs and of its inner values, if it has matrices to round."""
        output, (expert,) = self.fence.folder, self.expert.each
        width, inner = expert.up.weight.shape[1], expert.down.weight.shape[1]
        tensors = {
            key_of(weight): as_tensor(read_values(self.source, weight)).to(self.device)
            for weight in expert.weights
        }

        def run(spans: Sequence[Span], sizes: Tensor | None, sums: dict[int, HessianSum]) -> Tensor:
            def observe(weight: Weight, inputs: Tensor) -> None:
                if peaks and sizes is not None:
                    peaks(weight, inputs)
                if id(weight) in sums:
                    sums[id(weight)].add(inputs, sizes)

            inputs = read_rows(output, spans, width).to(self.device)
            return self.expert.run_one(0, inputs, lambda w: tensors[key_of(w)], observe)

        new_sum = functools.partial(HessianSum, device=self.device)
        sums, files = dict[int, HessianSum](), []
        if self.matrices:
            sums = {id(expert.up.weight): new_sum(width), id(expert.down.weight): new_sum(inner)}
        for spans, shares in self.tokens:
            data = as_bytes(run(spans, as_tensor(shares).to(self.device), sums))
            files.append(f"{self.scratch}/{uuid.uuid4().hex}")  # A task may run twice.
            self.fence.check()
            output.create(files[-1], data)
        if not sums:
            return files, []
        of_inputs, of_inner = (each.finish() for each in sums.values())
        # The layer has no inner values to lend, so some of its tokens stand in.
        if of_inner.tokens < self.layer.sample.size // (2 * width):
            run([self.layer.sample], None, sums := {id(expert.down.weight): new_sum(inner)})
            of_inner = of_inner.borrowing_from(sums.popitem()[1].finish())
        tensors.clear()
        lent = as_tensor(output.read(self.layer.hessian).view(np.float32)).view(width, width)
        of_inputs = of_inputs.borrowing_from(Hessian(lent, self.layer.tokens))
        return files, [of_inputs, replace(of_inner, is_of_inner_values=True)]

    def on_a_worker(self) -> RoundedExpert:
        """Dask's threads are its parallelism. They share these settings, so none restores them."""
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)
        use_fast_products(self.device)
        release_freed_memory()
        return self()
