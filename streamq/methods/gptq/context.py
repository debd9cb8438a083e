"""What the work on every layer shares: the pass, its threads, and the place for its results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from streamq.containers.dtypes import Floats
from streamq.engine.chosen_parts import ChosenMatrix, ChosenParts
from streamq.engine.runners.runner import Meter, Result
from streamq.engine.runners.threads import ThreadRunner
from streamq.engine.stage import KeptWorkspace
from streamq.forward.activation_peaks import ActivationPeaks
from streamq.forward.devices import buffers_on, moved, torch_threads
from streamq.forward.experts import Observer
from streamq.forward.forward_pass import Calls
from streamq.forward.layer import Layer
from streamq.forward.memory import release_freed_memory
from streamq.forward.parameters import WeightTensors, as_tensor
from streamq.forward.patches import filled
from streamq.forward.states import States
from streamq.methods.gptq.hessian import Hessian
from streamq.methods.gptq.inputs import InputHessians
from streamq.methods.gptq.matrices import Matrix
from streamq.methods.gptq.rounding import RoundPiece, pieces_to_round
from streamq.models.weights import Weight, read_values


class EnoughError(Exception):
    """Ends a layer's forward once it has shown what it was run for."""


@dataclass
class Context:
    workspace: KeptWorkspace
    parts: ChosenParts
    meter: Meter
    states: States  # The source's own, by batch.
    calls: Calls
    new_states: Callable[[], States]
    device: torch.device
    cores: int
    tasks_at_once: int
    peaks: ActivationPeaks | None  # Where the output has scales for activations.
    has_cache: bool
    unseen: list[str] = field(default_factory=list)  # Matrices whose inputs no module shows.

    def original(self, weight: Weight, rows: range | None = None) -> Floats:
        return read_values(self.workspace.source, weight, rows)

    def rounded(self, matrix: Matrix) -> Tensor:
        """Decoded from its stored bytes, and laid out as the output is."""
        encode, numbers = matrix.pieces[0].encode, matrix.numbers
        parts = self.parts.read(ChosenMatrix(matrix.weight, encode.bound_codec, numbers))
        return as_tensor(encode.bound_codec.decode(parts, encode.dtype)).view(matrix.weight.shape)

    @contextmanager
    def loaded(
        self, layer: Layer, tensors: WeightTensors | None = None, observe: Observer | None = None
    ) -> Iterator[Callable[[int, Tensor], Tensor]]:
        """Gives what runs a batch. The source's own weights count for the activations' peaks."""
        peaks = None if tensors else self.peaks

        def on_device(weight: Weight) -> Tensor:
            own = tensors(weight) if tensors else as_tensor(self.original(weight))
            return own.to(self.device)

        def show(weight: Weight, inputs: Tensor) -> None:
            if peaks:
                peaks(weight, inputs)
            if observe:
                observe(weight, inputs)

        def run(batch: int, hidden: Tensor) -> Tensor:
            release_freed_memory()
            call = moved(self.calls[batch][layer.index], self.device)
            return layer(hidden.to(self.device), call)

        with ExitStack() as stack:
            stack.enter_context(buffers_on(layer.module, self.device))
            stack.enter_context(filled(layer.module, layer.parameters, on_device, show))
            if peaks and self.has_cache:
                stack.enter_context(peaks.of_cache(layer))
            yield run

    def run_here(
        self, tasks: Sequence[Callable[[], Result]], collect: Callable[[Result], None]
    ) -> None:
        """Where memory allows fewer tasks than cores, each task's products use several."""
        at_once = max(1, min(self.tasks_at_once, len(tasks)))
        with torch_threads(max(1, self.cores // at_once)):
            ThreadRunner(at_once, None).run((partial(_in_a_thread, t) for t in tasks), collect)

    def round(
        self, matrices: Sequence[Matrix], hessian: Hessian, shift: Tensor | None = None
    ) -> None:
        def stored(task: RoundPiece) -> None:
            self.parts.store({task.piece.number: task()})

        tasks = pieces_to_round(self.workspace.source, matrices, hessian, shift)
        self.run_here([partial(stored, task) for task in tasks], lambda _: None)
        self.meter.advance(sum(matrix.weight.source_bytes for matrix in matrices))

    def round_observed(
        self, matrices: Sequence[Matrix], inputs: InputHessians, asked: object = None
    ) -> Hessian | None:
        """Those that `inputs` has seen. It gives the Hessian with the key that is `asked` for."""
        found = None
        for keys, hessian in inputs.finished():
            if own := [matrix for matrix in matrices if matrix.runs_as in keys]:
                self.round(own, hessian)
            found = hessian if asked in keys else found
        return found

    def left_of(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        return [matrix for matrix in matrices if matrix.numbers[0] not in self.parts.pieces]

    def round_unseen(self, matrices: Sequence[Matrix]) -> None:
        """With no Hessian, all columns count alike."""
        for matrix in self.left_of(matrices):
            self.unseen.append(matrix.weight.stored.name)
            self.round([matrix], Hessian(torch.zeros(2 * matrix.weight.shape[1:]), 0))


def _in_a_thread(task: Callable[[], Result]) -> Result:
    torch.get_num_threads()  # A new thread takes up the count only now, and BLAS would not wait.
    release_freed_memory()
    return task()
