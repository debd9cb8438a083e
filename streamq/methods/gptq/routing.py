"""A layer with routed experts: all batches run up to them, each runs once, and then all go on."""

import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from streamq.containers.folder import Span
from streamq.forward.devices import CPU
from streamq.forward.experts import Experts
from streamq.forward.layer import Layer
from streamq.forward.patches import forwarding
from streamq.methods.gptq.context import Context, EnoughError
from streamq.methods.gptq.costs import EXPERT_RUN_BYTES, SCRATCH, STAND_INS
from streamq.methods.gptq.experts import (
    LayerInputs,
    RoundedExpert,
    RoundExpert,
    Tokens,
    as_bytes,
    read_rows,
)
from streamq.methods.gptq.hessian import Hessian, NotFiniteError
from streamq.methods.gptq.inputs import InputHessians
from streamq.methods.gptq.matrices import MIXING_ROLES, Matrix
from streamq.methods.gptq.workers import TorchTask

_EXPERTS = ("the experts",)  # The key of their inputs.


def round_routed_layer(context: Context, layer: Layer, matrices: Sequence[Matrix]) -> list[int]:
    """Takes the source's stream through it. Gives how many tokens each expert got."""
    assert layer.experts
    module, states = layer.experts.module, context.states
    dense = [matrix for matrix in matrices if matrix.weight.expert is None]
    inputs = InputHessians({_EXPERTS, *(matrix.runs_as for matrix in dense)}, context.device)
    exchange, mixer = _Exchange(context, layer.experts), _Replay(context, layer)

    def send(*args: Tensor, **more: Tensor) -> None:
        tokens, chosen, shares = (*args, *more.values())
        inputs.add(_EXPERTS, tokens)
        exchange.send(tokens, chosen.cpu(), shares.float().cpu())
        raise EnoughError

    with context.loaded(layer, observe=inputs) as run, forwarding(module, send):
        for batch, hidden in enumerate(states):
            with mixer.recording(batch), suppress(EnoughError):
                run(batch, hidden)
            inputs.end_batch()
    exchange.lend(context.round_observed(dense, inputs, _EXPERTS))
    exchange.run_experts([matrix for matrix in matrices if matrix.weight.expert is not None])

    inputs = InputHessians({matrix.runs_as for matrix in context.left_of(dense)}, context.device)
    with context.loaded(layer, observe=inputs) as run:
        for batch, hidden in enumerate(states):
            with mixer.replaying(batch), forwarding(module, partial(exchange.receive, batch)):
                states[batch] = run(batch, hidden).cpu()
            inputs.end_batch()
    exchange.clear()
    context.round_observed(dense, inputs)
    context.round_unseen(dense)
    return exchange.counts


class _Replay:
    """Keeps what the layer's attention gave, so that it need not run twice."""

    def __init__(self, context: Context, layer: Layer) -> None:
        names = (n for n, p in layer.parameters.items() if p.weights[0].spec.role in MIXING_ROLES)
        path = next(names, "").partition(".")[0]
        self._module = layer.module.get_submodule(path) if path else nn.Identity()
        self._outputs, self._device = context.new_states(), context.device
        self._forms: dict[int, Callable[[Tensor], object]] = {}

    def recording(self, batch: int) -> Any:
        def record(_module: nn.Module, _inputs: object, output: object) -> None:
            if isinstance(output, Tensor):
                self._outputs[batch], self._forms[batch] = output.cpu(), lambda own: own
            # A layer has no use for the attention's weights, which come second.
            elif isinstance(output, tuple) and len(output) == 2 and _is_weights(output[1]):
                self._outputs[batch], self._forms[batch] = output[0].cpu(), lambda own: (own, None)

        return self._module.register_forward_hook(record)

    @contextmanager
    def replaying(self, batch: int) -> Iterator[None]:
        with ExitStack() as stack:
            if form := self._forms.get(batch):
                output = form(self._outputs[batch].to(self._device))
                stack.enter_context(forwarding(self._module, lambda *_, **__: output))
            yield


def _is_weights(value: object) -> bool:
    is_tensor = isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point()
    return value is None or is_tensor


class _Batch(NamedTuple):
    """Its tokens, once for each expert that they go to, in the order of the experts."""

    file: str
    size: int  # Distinct tokens.
    tokens: Tensor
    shares: Tensor
    starts: list[int]  # Of each expert, and the end.


class _Exchange:
    """The files in which tokens go to the experts' tasks, and come back."""

    def __init__(self, context: Context, experts: Experts) -> None:
        self._context, self._experts = context, experts
        self._output = context.workspace.fence.folder
        # The late tasks of a killed run may still write to its folder.
        self._folder = context.workspace.path(f"{SCRATCH}/{uuid.uuid4().hex}")
        self._width = experts.each[0].up.weight.shape[1]
        self._batches: list[_Batch] = []
        self._sample: list[Tensor] = []
        self._places: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        self._files: dict[int, list[str]] = {}
        self.counts = [0] * len(experts.each)

    def send(self, inputs: Tensor, chosen: Tensor, shares: Tensor) -> None:
        if not shares.isfinite().all():
            raise NotFiniteError
        picks = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.counts))
        tokens, starts = picks // chosen.shape[1], [0, *counts.cumsum(0).tolist()]
        file = self._put(f"in-{len(self._batches)}", as_bytes(inputs.bfloat16()[tokens])).file
        self._batches.append(_Batch(file, len(inputs), tokens, shares.flatten()[picks], starts))
        self.counts = (counts + torch.tensor(self.counts)).tolist()
        step = max(1, len(inputs) * len(self._context.calls) // STAND_INS)
        self._sample.append(inputs[len(self._batches) * 7 % step :: step].to(CPU, copy=True))

    def lend(self, hessian: Hessian | None) -> None:
        assert hessian
        mean = self._put("hessian", hessian.mean.numpy().ravel().view(np.uint8))
        sample = self._put("sample", as_bytes(torch.cat(self._sample)[:STAND_INS]))
        self._layer = LayerInputs(mean, hessian.tokens, sample)

    def run_experts(self, matrices: Sequence[Matrix]) -> None:
        context, workspace = self._context, self._context.workspace
        is_cluster, by_expert = workspace.runner.is_cluster, defaultdict(list)
        for matrix in matrices:
            by_expert[matrix.weight.expert].append(matrix)
        tasks = [
            RoundExpert(
                number,
                Experts(self._experts.module, [expert]),
                by_expert[number],
                list(self._tokens_of(number)),
                self._layer,
                workspace.source,
                workspace.fence,
                workspace.subfolder,
                self._folder,
                CPU if is_cluster else context.device,
                context.peaks is not None,
            )
            for number, expert in enumerate(self._experts.each)
            if by_expert[number] or self.counts[number]
        ]
        tasks.sort(key=lambda task: -self.counts[task.number])  # No core should wait at the end.

        def collect(done: RoundedExpert) -> None:
            self._files[done.number] = done.outputs
            context.parts.pieces.update(done.pieces)
            if context.peaks:
                context.peaks.merge(done.peaks)
            context.meter.advance(sum(m.weight.source_bytes for m in by_expert[done.number]))

        if is_cluster:
            workspace.runner.run((TorchTask(pickle.dumps(t.on_a_worker)) for t in tasks), collect)
        else:
            context.run_here(tasks, collect)
        self._output.remove(batch.file for batch in self._batches)

    def receive(self, number: int, *_: Tensor, **__: Tensor) -> Tensor:
        """The experts' outputs are summed in their order, whichever ended first."""
        batch, row = self._batches[number], 2 * self._width
        total = torch.zeros(batch.size, self._width)
        for expert, run, first in sorted(self._places[number]):
            own = slice(batch.starts[expert], batch.starts[expert + 1])
            span = Span(self._files[expert][run], first * row, (own.stop - own.start) * row)
            outputs = read_rows(self._output, [span], self._width).mul_(batch.shares[own, None])
            total.index_add_(0, batch.tokens[own], outputs)
        return total.to(self._context.device)

    def clear(self) -> None:
        self._output.remove_tree(self._folder)

    def _tokens_of(self, expert: int) -> Iterator[Tokens]:
        """It notes where each batch will find its outputs: in which run's file, from which row."""
        spans, shares = list[Span](), list[Tensor]()
        run, row = 0, 2 * self._width
        for number, batch in enumerate(self._batches):
            start, stop = batch.starts[expert : expert + 2]
            if start < stop:
                self._places[number].append((expert, run, sum(map(len, shares))))
                spans.append(Span(batch.file, start * row, (stop - start) * row))
                shares.append(batch.shares[start:stop])
            is_full = sum(span.size for span in spans) >= EXPERT_RUN_BYTES
            if spans and (is_full or number == len(self._batches) - 1):
                yield Tokens(spans, torch.cat(shares).numpy())
                spans, shares, run = [], [], run + 1

    def _put(self, name: str, data: np.ndarray) -> Span:
        self._output.create(file := f"{self._folder}/{name}", data)
        return Span(file, 0, data.size)
