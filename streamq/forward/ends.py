"""What comes before and after the layers, by the model's own forward with stand-ins for them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamq.forward.experts import Observer
from streamq.forward.layer import Call
from streamq.forward.parameters import (
    ParameterMatcher,
    as_tensor,
    stored_in,
    tensors_of,
)
from streamq.forward.patches import filled, forwarding, holding
from streamq.forward.skeleton import Skeleton, cannot_run
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight, WeightValues

HEAD_ROWS = 1024  # In one slice.
_LONGEST_READ = 2**20  # Values of an embedding,
_LONGEST_GAP = 2**17  # and how many unwanted ones cost less than another read.


class _EnoughError(Exception):
    """Ends the model's forward once we have what we ran it for."""


class _NoOutput:
    """Stands in for the decoder's output, where the head's is given."""

    last_hidden_state = torch.zeros(1, 1, 1)

    def __getitem__(self, _: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, _: str) -> None:
        return None


class Ends:
    def __init__(self, model: Model, skeleton: Skeleton, matcher: ParameterMatcher) -> None:
        self._model, self._skeleton = model, skeleton
        outer = [weight for weight in model.weights if weight.layer is None]
        head = next((weight for weight in outer if weight.spec.role is Role.HEAD), None)
        wanted = stored_in(skeleton.decoder, without=[skeleton.layers])
        self.parameters = matcher.match("", wanted, [w for w in outer if w is not head])
        self._tables = {
            module: self.parameters.pop(f"{path}.weight").weights[0]
            for path, module in skeleton.decoder.named_modules()
            if isinstance(module, nn.Embedding) and f"{path}.weight" in self.parameters
        }
        self.embeddings = list(self._tables.values())
        self.head = head or self._tables[skeleton.whole.get_input_embeddings()]
        if skeleton.head is not None:
            rest = stored_in(skeleton.whole, without=[skeleton.decoder])
            if [tuple(tensor.shape) for tensor in rest.values()] != [self.head.shape]:
                raise cannot_run(model, f"its head is {', '.join(rest)}, not one plain matrix")

    @contextmanager
    def loaded(self, values: WeightValues, observe: Observer | None = None) -> Iterator[None]:
        """For `enter` and `leave`. It holds neither the embeddings nor the head."""
        with filled(self._skeleton.decoder, self.parameters, tensors_of(values), observe):
            yield

    def enter(self, tokens: Tensor, values: WeightValues) -> tuple[Tensor, list[Call]]:
        """The first layer's hidden states, and each layer's other arguments."""
        calls: list[Call] = []
        passed: list[Tensor] = []

        def record(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if passed and not hidden_states.is_set_to(passed[-1]):
                raise cannot_run(self._model, "it changes the hidden states between layers")
            calls.append(Call(args, kwargs))
            passed.append(hidden_states)
            if len(calls) == len(self._skeleton.layers):
                raise _EnoughError
            return passed[-1]

        self._run(tokens, record, partial(_read_rows, values))
        return passed[0], calls

    def leave(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """The head's input, from the last layer's output."""
        seen: list[Tensor] = []

        def record(inputs: Tensor) -> None:
            seen.append(inputs)
            raise _EnoughError

        with ExitStack() as stack:
            if self._skeleton.head is not None:
                stack.enter_context(forwarding(self._skeleton.head, record))
            output = self._run(tokens, lambda *_, **__: hidden, _zero_rows)
        return seen[0] if seen else output.last_hidden_state

    def head_slices(self, values: WeightValues) -> Iterator[tuple[range, Tensor]]:
        """Some tokens of the vocabulary, and their rows of the head."""
        for start in range(0, self.head.shape[0], HEAD_ROWS):
            rows = range(start, min(start + HEAD_ROWS, self.head.shape[0]))
            yield rows, as_tensor(values(self.head, rows))

    def logits(self, inputs: Tensor, head_slice: Tensor) -> Tensor:
        """[tokens, rows of the slice], scaled or capped as the model does."""
        product = nn.functional.linear(inputs, head_slice)
        skeleton = self._skeleton
        if skeleton.head is None:
            return product
        with (
            forwarding(skeleton.decoder, lambda *_, **__: _NoOutput()),
            forwarding(skeleton.head, lambda _: product[None]),
        ):
            logits: Tensor = skeleton.whole(input_ids=torch.zeros(1, 1, dtype=torch.long)).logits
        return logits[0]

    def _run(
        self,
        tokens: Tensor,
        layer: Callable[..., Tensor],
        rows_of: Callable[[Weight, Tensor], Tensor],
    ) -> Any:
        with ExitStack() as stack, suppress(_EnoughError):
            for module in self._skeleton.layers:
                stack.enter_context(forwarding(module, layer))
            for module, weight in self._tables.items():
                look_up = partial(_look_up, module, partial(rows_of, weight))
                stack.enter_context(forwarding(module, look_up))
            return self._skeleton.whole(input_ids=tokens, use_cache=False)
        return None


def _look_up(module: nn.Embedding, rows_of: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    """The module's own forward, which may scale, on a table of only the rows that it needs."""
    wanted, places = torch.unique(tokens, return_inverse=True)
    module.padding_idx = None  # It may lie beyond that table, and matters only in training.
    with holding(module, "weight", rows_of(wanted)):
        return type(module).forward(module, places)


def _zero_rows(weight: Weight, wanted: Tensor) -> Tensor:
    return torch.zeros(len(wanted), weight.shape[1])


def _read_rows(values: WeightValues, weight: Weight, wanted: Tensor) -> Tensor:
    """`wanted` is sorted."""
    rows, width = wanted.numpy(), weight.shape[1]
    breaks = (np.diff(rows) * width > _LONGEST_GAP) | (np.diff(rows * width // _LONGEST_READ) > 0)
    runs = np.split(rows, np.flatnonzero(breaks) + 1)
    parts = [values(weight, range(run[0], run[-1] + 1))[run - run[0]] for run in runs]
    return as_tensor(np.concatenate(parts))
