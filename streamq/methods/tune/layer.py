"""Tunes one layer to give the source's outputs: all but its routed experts together, then those."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from streamq.engine.chosen_parts import ChosenMatrix
from streamq.errors import InputError
from streamq.forward.devices import buffers_on, moved
from streamq.forward.experts import Observer
from streamq.forward.forward_pass import Calls, ForwardPass
from streamq.forward.layer import Call, Layer
from streamq.forward.parameters import WeightTensors, tensors_of
from streamq.forward.patches import filled, forwarding
from streamq.forward.states import States
from streamq.methods.tune.experts import Routing, tune_experts
from streamq.methods.tune.matrices import InputSquares, Matrices

# From a batch's number, then the experts' inputs, the chosen experts and their shares.
_RunExperts = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Stream(NamedTuple):
    states: States
    calls: Calls


@dataclass(frozen=True)
class LayerTuner:
    forward: ForwardPass
    matrices: Matrices
    layer: Layer
    reference: Stream  # The source's own. Tuning takes it through the layer.
    inputs: Stream

    def tune(self, own: Sequence[ChosenMatrix]) -> None:
        new_states = self.forward.new_states
        routing = Routing(new_states(), new_states(), new_states())
        squares = self._advance_reference(routing)
        care = [self._care(target) for target in self.reference.states]
        if together := [matrix for matrix in own if matrix.weight.expert is None]:
            self._tune_together(together, squares, routing, care)
        if routed := [matrix for matrix in own if matrix.weight.expert is not None]:
            assert self.layer.experts
            self._route(self.matrices.as_tuned(together), routing)
            tune_experts(self.layer.experts, routed, routing, torch.cat(care), self.matrices)

    def _advance_reference(self, routing: Routing) -> InputSquares:
        original, squares = tensors_of(self.matrices.original), InputSquares()

        def record(batch: int, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
            assert self.layer.experts
            outputs = self.layer.experts.run(original, None, inputs, chosen, shares)
            routing.original_inputs[batch], routing.original_outputs[batch] = inputs, outputs
            return outputs.clone()

        states, calls = self.reference
        with self._loaded(original, record, squares) as run:
            for batch, own in enumerate(calls):
                states[batch] = run(batch, states[batch], own[self.layer.index])
        return squares

    def _care(self, target: Tensor) -> Tensor:
        """A norm follows, so error counts against its token's size. A few tokens are huge."""
        energy = _by_token(target).square().sum(1)
        if not energy.isfinite().all():
            raise InputError(
                f"Layer {self.layer.index} of {self.matrices.source.locate()} gives values that "
                "are NaN or infinite. Check its weights and its config."
            )
        return torch.where(energy > 1e-30, 1 / energy, 0)

    def _tune_together(
        self, own: list[ChosenMatrix], squares: InputSquares, routing: Routing, care: list[Tensor]
    ) -> None:
        """The routed experts give what they give in the source, so none of them is in memory."""
        device, (states, calls) = self.matrices.device, self.inputs

        def as_in_source(batch: int, *_: Tensor) -> Tensor:
            return routing.original_outputs[batch].to(device, copy=True)

        def loss(batch: int, tensors: WeightTensors) -> Tensor:
            call = calls[batch][self.layer.index]
            with self._loaded(tensors, as_in_source) as run:
                outputs = run(batch, states[batch].to(device), moved(call, device))
            errors = _by_token(outputs - self.reference.states[batch].to(device))
            return (errors.square().sum(1) * care[batch].to(device)).sum()

        with buffers_on(self.layer.module, device):
            self.matrices.tune(own, squares, loss, len(calls))

    def _route(self, tensors: WeightTensors, routing: Routing) -> None:
        def record(batch: int, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
            routing.inputs[batch] = inputs
            routing.chosen.append(chosen)
            routing.shares.append(shares)
            return torch.zeros_like(inputs)

        with self._loaded(tensors, record) as run:
            for batch, own in enumerate(self.inputs.calls):
                run(batch, self.inputs.states[batch], own[self.layer.index])

    @contextmanager
    def _loaded(
        self, tensors: WeightTensors, run_experts: _RunExperts, observe: Observer | None = None
    ) -> Iterator[Callable[[int, Tensor, Call], Tensor]]:
        layer = self.layer

        def run(batch: int, hidden: Tensor, call: Call) -> Tensor:
            if not layer.experts:
                return layer(hidden, call)
            with forwarding(
                layer.experts.module,
                lambda *args, **more: run_experts(batch, *args, *more.values()),
            ):
                return layer(hidden, call)

        with filled(layer.module, layer.parameters, tensors, observe):
            yield run


def _by_token(hidden: Tensor) -> Tensor:
    return hidden.flatten(2).flatten(0, 1)
