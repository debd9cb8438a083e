"""Changes to a module that last as long as a `with` block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from streamq.forward.experts import Observer
from streamq.forward.parameters import Parameter, WeightTensors
from streamq.models.weights import Weight


@contextmanager
def forwarding(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


@contextmanager
def holding(module: nn.Module, name: str, tensor: Tensor) -> Iterator[None]:
    """Unlike a new `nn.Parameter`, this keeps the tensor's gradients flowing."""
    table: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
    before, table[name] = table[name], tensor
    del tensor
    try:
        yield
    finally:
        table[name] = before


@contextmanager
def filled(
    module: nn.Module,
    parameters: Mapping[str, Parameter],
    tensors: WeightTensors,
    observe: Observer | None = None,
) -> Iterator[None]:
    with ExitStack() as stack:
        for name, parameter in parameters.items():
            path, _, own_name = name.rpartition(".")
            owner = module.get_submodule(path)
            stack.enter_context(holding(owner, own_name, parameter.assemble(tensors)))
            if observe and own_name == "weight" and parameter.like.ndim == 2:
                hook = partial(_show_input, observe, _facing_the_input(parameter))
                stack.enter_context(owner.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def _facing_the_input(parameter: Parameter) -> list[Weight]:
    """A transposed view has other columns than its parameter."""
    turned = [bool(view.strides and view.strides[-1] != 1) for view in parameter.views] or [False]
    return [weight for weight, skip in zip(parameter.weights, turned, strict=True) if not skip]


def _show_input(
    observe: Observer, weights: list[Weight], _: nn.Module, args: Any, kwargs: Any
) -> None:
    inputs = next(iter((*args, *kwargs.values())))
    for weight in weights:
        if inputs.shape[-1] == weight.shape[-1]:
            observe(weight, inputs)
