"""One decoder layer: transformers' module, and the weights behind it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from streamq.forward.experts import Experts, Observer, find_experts
from streamq.forward.parameters import (
    Parameter,
    ParameterMatcher,
    WeightTensors,
    stored_in,
)
from streamq.forward.patches import filled, forwarding
from streamq.models.weights import Model, Weight


@dataclass(frozen=True)
class Call:
    """What the model gives a layer besides the hidden states: masks, positions and so on."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def shared_entries(self) -> int:
        """It grows where a layer leaves something, such as its keys, for later ones."""
        return sum(len(each) for each in self.kwargs.values() if isinstance(each, Mapping))


@dataclass(frozen=True)
class Layer:
    index: int
    module: nn.Module
    parameters: dict[str, Parameter]  # By their names in `module`. The experts' are not here.
    experts: Experts | None
    weights: Sequence[Weight]  # All of them, the experts' too.

    @contextmanager
    def loaded(self, tensors: WeightTensors, observe: Observer | None = None) -> Iterator[None]:
        """Asks `tensors` for the parameters now, and for an expert's each time that it runs."""
        with ExitStack() as stack:
            stack.enter_context(filled(self.module, self.parameters, tensors, observe))
            if experts := self.experts:

                def run(*args: Tensor, **kwargs: Tensor) -> Tensor:
                    return experts.run(tensors, observe, *args, *kwargs.values())

                stack.enter_context(forwarding(experts.module, run))
            yield

    def __call__(self, hidden: Tensor, call: Call) -> Tensor:
        """Only while it is `loaded`."""
        output: Tensor = self.module(hidden, *call.args, **call.kwargs)
        return output


def match_layer(
    model: Model, matcher: ParameterMatcher, index: int, module: nn.Module, weights: list[Weight]
) -> Layer:
    experts = find_experts(model, module, [w for w in weights if w.expert is not None])
    for weight in experts.each[0].weights if experts else ():
        matcher.refuse_rearranged(weight)
    wanted = stored_in(module, without=[experts.module] if experts else [])
    parameters = matcher.match(f"layers.{index}.", wanted, [w for w in weights if w.expert is None])
    return Layer(index, module, parameters, experts, weights)
