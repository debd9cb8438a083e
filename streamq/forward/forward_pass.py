"""Runs a model on some tokens in float32, one layer at a time, and one expert at a time.

A `ForwardPass` holds no weights, so one serves a source and any number of its quantized forms:

    forward = ForwardPass(model, tokens, memory)   # tokens: [sequences, length]
    inputs = forward.head_inputs(values)           # A whole pass; `values` is a WeightValues.
    for rows, head in forward.ends.head_slices(values):
        logits = forward.ends.logits(inputs[0].flatten(0, 1), head)

Or step by step:

    states, calls = forward.start(values)          # By batch; calls[batch][layer.index].
    for layer in forward.layers:
        with layer.loaded(tensors_of(values)):
            for batch, hidden in enumerate(states):
                states[batch] = layer(hidden, calls[batch][layer.index])
    forward.finish(values, states)                 # Now they are the head's inputs.

`layer.loaded` takes any function from a Weight to a tensor of its shape, and gradients flow back to
those tensors, the experts' too. `layer.weights` lists the weights; `layer.parameters` and
`layer.experts.each` say what each is for, and `layer.experts.run_one` runs a single expert. An
`observe` function is shown the input of every matrix. `forward.new_states()` makes room for more
hidden states.

A layer may leave keys in its `Call` for later layers, so two streams of hidden states should each
have the calls of a `start` of their own.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from streamq.containers.dtypes import Floats
from streamq.errors import InputError
from streamq.forward.ends import Ends
from streamq.forward.experts import Observer
from streamq.forward.layer import Call, Layer, match_layer
from streamq.forward.memory import (
    DECODER_BYTES,
    SequenceNeeds,
    argument_tensors,
    choose_batching,
    measure_activations,
    weight_bytes,
)
from streamq.forward.parameters import ParameterMatcher, tensors_of
from streamq.forward.skeleton import build_skeleton, cannot_run
from streamq.forward.states import States
from streamq.models.weights import Model, Weight, WeightValues
from streamq.results import Progress

Tokens = NDArray[np.int64]
Calls = list[list[Call]]

_BATCH_TOKENS = 1024  # More only miss the CPU's caches,
_TOKENS_FOR_EACH_EXPERT = 128  # unless they spare us reading the experts again.


class ForwardPass:
    def __init__(
        self,
        model: Model,
        tokens: Tokens,
        memory: int | None = None,
        *,
        reserve: int = 0,
        decodes: bool = False,
        sliced: Iterable[Weight] = (),
        state_sets: int = 1,
        largest_batch: int | None = None,
        spill_folder: Path | None = None,
    ) -> None:
        """Reads no weights. `memory` caps the whole process, or else it takes 3/4 of what is free.

        The caller may `reserve` bytes for itself, and hold `state_sets` of hidden states at once;
        `batching.spare` is what remains. It `decodes` if it will run quantized outputs. `sliced`
        are the heads and embeddings that it will read some rows at a time.
        """
        self.model, self.tokens, self._spill_folder = model, tokens, spill_folder
        skeleton = build_skeleton(model)
        matcher = ParameterMatcher(model, skeleton)
        by_layer: dict[int | None, list[Weight]] = defaultdict(list)
        for weight in model.weights:
            by_layer[weight.layer].append(weight)
        self.ends = Ends(model, skeleton, matcher)
        self.layers = [
            match_layer(model, matcher, index, module, by_layer[index])
            for index, module in enumerate(skeleton.layers)
        ]
        self._refuse_unknown_tokens()
        if decodes or any(weight.is_quantized for weight in model.weights):
            reserve += DECODER_BYTES
        experts = max(len(layer.experts.each) if layer.experts else 0 for layer in self.layers)
        useful = max(_BATCH_TOKENS, _TOKENS_FOR_EACH_EXPERT * experts)
        self.needs = self._measure_needs()
        self.batching = choose_batching(
            memory,
            reserve + weight_bytes(self.layers, self.ends, sliced),
            self.needs,
            len(tokens),
            state_sets,
            largest_batch or math.ceil(useful / tokens.shape[1]),
        )
        self.batches = torch.split(torch.from_numpy(tokens), self.batching.batch)

    def new_states(self) -> States:
        return States(self.batching.spills, self._spill_folder)

    @torch.no_grad()
    def start(self, values: WeightValues, observe: Observer | None = None) -> tuple[States, Calls]:
        states, calls = self.new_states(), Calls()
        with self.ends.loaded(values, observe):
            for batch, tokens in enumerate(self.batches):
                states[batch], own = self.ends.enter(tokens, values)
                calls.append(_sharing(own, calls[0]) if calls else own)
        return states, calls

    @torch.no_grad()
    def advance(
        self,
        layer: Layer,
        values: WeightValues,
        states: States,
        calls: Calls,
        observe: Observer | None = None,
    ) -> None:
        """Takes `states` through one layer."""
        with layer.loaded(tensors_of(values), observe):
            for batch, own in enumerate(calls):
                states[batch] = layer(states[batch], own[layer.index])

    @torch.no_grad()
    def finish(self, values: WeightValues, states: States) -> None:
        with self.ends.loaded(values):
            for batch, tokens in enumerate(self.batches):
                states[batch] = self.ends.leave(tokens, states[batch])

    def head_inputs(
        self, values: WeightValues, after_layer: Callable[[Layer], None] | None = None
    ) -> States:
        states, calls = self.start(values)
        for layer in self.layers:
            self.advance(layer, values, states, calls)
            if after_layer:
                after_layer(layer)
        self.finish(values, states)
        return states

    def _refuse_unknown_tokens(self) -> None:
        rows = min(weight.shape[0] for weight in (self.ends.head, *self.ends.embeddings))
        if self.tokens.max() >= rows:
            raise InputError(
                f"{self.model.checkpoint.source.locate()} has an embedding of {rows:,} rows, but "
                f"its tokenizer gives the token {self.tokens.max():,}. Check that the tokenizer "
                "and the weights come from the same model."
            )

    @torch.no_grad()
    def _measure_needs(self) -> SequenceNeeds:
        """Two sequences show which arguments each needs of its own."""
        one = torch.zeros(1, self.tokens.shape[1], dtype=torch.long)
        try:
            with self.ends.loaded(_row_numbers):
                hidden, calls = self.ends.enter(one, _row_numbers)
                others = _sharing(self.ends.enter(one + 1, _row_numbers)[1], calls)
            shared = set(map(id, argument_tensors(calls)))
            own = {id(t): t.nbytes for t in argument_tensors(others) if id(t) not in shared}
            return measure_activations(self.layers, hidden, calls, sum(own.values()))
        except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
            cause = f"its layers do not run one at a time ({error!s:.300})"
            raise cannot_run(self.model, cause) from error


def _row_numbers(weight: Weight, rows: range | None = None) -> Floats:
    """Values that differ from token to token, with nothing read."""
    rows = rows or range(weight.shape[0])
    numbers = np.cos(np.arange(rows.start, rows.stop, dtype=np.float32))
    return np.multiply.outer(numbers, np.ones(weight.shape[1:], np.float32))


def _sharing(calls: list[Call], earlier: list[Call]) -> list[Call]:
    """Masks and positions are the same in every batch, so keep one copy of them."""
    pairs = zip(argument_tensors(calls), argument_tensors(earlier), strict=False)
    distinct = {id(own): (own, other) for own, other in pairs}
    same = {key: other for key, (own, other) in distinct.items() if torch.equal(own, other)}

    def is_empty(part: object) -> bool:  # Layers may fill it for each other, so it is not copied.
        return isinstance(part, dict | list) and not part

    parts = [(call.args, call.kwargs) for call in calls]
    shared = tree_map_only(Tensor, lambda t: same.get(id(t), t), parts, is_leaf=is_empty)
    return [Call(*each) for each in shared]


class PassProgress:
    def __init__(self, forward: ForwardPass, stage: str, progress: Progress | None, first: int = 0):
        sizes = [sum(weight.source_bytes for weight in layer.weights) for layer in forward.layers]
        self._done = [0, *itertools.accumulate([*sizes, forward.ends.head.source_bytes])]
        self._stage, self._progress = stage, progress
        self._show(first)

    def after(self, layer: Layer) -> None:
        self._show(layer.index + 1)

    def finish(self) -> None:
        self._show(-1)

    def _show(self, step: int) -> None:
        if self._progress:
            self._progress(self._stage, self._done[step], self._done[-1])
