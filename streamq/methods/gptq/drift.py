"""A layer with no experts. Its output projections make up for part of the errors before them.

A second stream of hidden states goes through the rounded weights, and drifts from the source's.
Where a layer only adds its projections' outputs to the stream, that drift can be regressed on
their inputs, and they are rounded towards the result.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from streamq.forward.layer import Layer
from streamq.forward.parameters import as_tensor
from streamq.forward.patches import forwarding
from streamq.forward.states import States
from streamq.methods.gptq.context import Context, EnoughError
from streamq.methods.gptq.hessian import HessianSum, times_inverse
from streamq.methods.gptq.inputs import InputHessians
from streamq.methods.gptq.matrices import OUTPUT_ROLES, Matrix
from streamq.models.weights import BARE_SPECS, Weight
from streamq.planning.rounding import key_of

# The whole regression would fit the text: on other text, that measured no better than none.
_MOST_CORRECTION, _TOKENS_FOR_HALF = 0.5, 5  # The second is for each column.
_MOST_MISFIT = 1e-3  # Of a layer's step, against the sum of its projections' outputs.


class _Projection(NamedTuple):
    matrix: Matrix
    module: nn.Module
    weight: Weight


def round_dense_layer(
    context: Context, layer: Layer, matrices: Sequence[Matrix], drifted: States | None
) -> States | None:
    """Takes both streams through it. None stands for a stream that is the source's."""
    states, projections = context.states, _projections(layer, matrices)
    with context.loaded(layer) as run, _outputs_of(projections) as outputs:
        first = states[0].to(context.device)
        gain = _gain(run(0, first.clone()) - first, outputs, len(projections))
        projections = [projections[number] for number, _ in outputs]  # As they run.
    if gain is None or context.calls[0][layer.index].shared_entries:
        projections = []
    others = [matrix for matrix in matrices if all(matrix is not p.matrix for p in projections)]
    inputs = InputHessians({matrix.runs_as for matrix in others}, context.device)
    stream = drifted or context.new_states()
    wanted = [context.new_states() for _ in projections]  # Of each one's outputs.
    with context.loaded(layer, observe=inputs) as run, _outputs_of(projections) as outputs:
        for batch, hidden in enumerate(states):
            if projections and not drifted:
                stream[batch] = hidden
            behind = hidden - stream[batch] if projections else 0.0
            states[batch] = run(batch, hidden).cpu()
            for number, output in outputs:
                wanted[number][batch] = output.cpu() + (0.0 if number else behind / (gain or 1))
            outputs.clear()
            inputs.end_batch()
    context.round_observed(others, inputs)
    context.round_unseen(others)
    for number, projection in enumerate(projections):
        for batch, left in enumerate(
            _round_towards(context, layer, matrices, projection, stream, wanted[number])
        ):
            if number + 1 < len(projections):
                wanted[number + 1][batch] += left
            else:
                stream[batch] = states[batch] - (gain or 1) * left
    return stream if projections else None


def _projections(layer: Layer, matrices: Sequence[Matrix]) -> list[_Projection]:
    found = []
    for name, parameter in layer.parameters.items():
        weight, path = parameter.weights[0], name.rpartition(".")[0]
        own = [matrix for matrix in matrices if matrix.runs_as == key_of(weight)]
        if weight.spec.role in OUTPUT_ROLES and not parameter.views and len(own) == 1:
            held, module = own[0].weight, layer.module.get_submodule(path)
            has_same_rows = held.strides is None or held.column_order is not None
            if type(module) is nn.Linear and held.shape == weight.shape and has_same_rows:
                found.append(_Projection(own[0], module, weight))
    return found


@contextmanager
def _outputs_of(projections: Sequence[_Projection]) -> Iterator[list[tuple[int, Tensor]]]:
    outputs: list[tuple[int, Tensor]] = []

    def record(number: int, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        outputs.append((number, output.clone()))

    with ExitStack() as stack:
        for number, projection in enumerate(projections):
            stack.enter_context(projection.module.register_forward_hook(partial(record, number)))
        yield outputs


def _gain(step: Tensor, outputs: Sequence[tuple[int, Tensor]], count: int) -> float | None:
    """What the layer multiplies their sum by, if that is all that it adds to the stream."""
    is_once_each = sorted(number for number, _ in outputs) == list(range(count))
    if not count or not is_once_each or any(own.shape != step.shape for _, own in outputs):
        return None
    total = torch.stack([own for _, own in outputs]).sum(0)
    gain = (total * step).sum() / total.square().sum()
    return float(gain) if (step - gain * total).norm() < _MOST_MISFIT * step.norm() else None


def _round_towards(
    context: Context,
    layer: Layer,
    matrices: Sequence[Matrix],
    projection: _Projection,
    stream: States,
    wanted: States,
) -> Iterator[Tensor]:
    """Gives, for each batch, what its outputs still lack."""
    matrix, module, weight = projection
    device, seen = context.device, context.new_states()
    total, moments = HessianSum(weight.shape[1], device), torch.zeros(weight.shape, device=device)

    def record(batch: int, inputs: Tensor) -> None:
        lack = wanted[batch].to(device) - nn.Linear.forward(module, inputs)  # type: ignore[arg-type]
        total.add(inputs)
        moments.addmm_(lack.flatten(0, -2).T, inputs.flatten(0, -2))
        seen[batch], wanted[batch] = inputs.cpu(), lack.cpu()
        raise EnoughError

    with context.loaded(layer, partial(_as_rounded, context, matrices)) as run:
        for batch, hidden in enumerate(stream):
            with forwarding(module, partial(record, batch)), suppress(EnoughError):
                run(batch, hidden)
    hessian = total.finish()
    # The Hessian is a mean over the tokens, and the moments are a sum.
    share = _MOST_CORRECTION / (hessian.tokens + _TOKENS_FOR_HALF * weight.shape[1])
    shift = times_inverse(moments.cpu().mul_(share), hessian).nan_to_num_(0, 0, 0)
    places = matrix.weight.column_order
    context.round([matrix], hessian, shift if places is None else shift[:, places])
    del hessian, shift
    change = _as_rounded(context, matrices, weight) - as_tensor(context.original(weight))
    change = change.to(device)
    for inputs, lack in zip(seen, wanted, strict=True):
        yield lack - nn.functional.linear(inputs.to(device), change).cpu()


def _as_rounded(context: Context, matrices: Sequence[Matrix], weight: Weight) -> Tensor:
    """The output may cut and order the weight's tensor in other ways than the model does."""
    stored, left = weight.stored, context.left_of(matrices)
    own = [m for m in matrices if m.weight.stored.name == stored.name and m not in left]
    if not own:
        return as_tensor(context.original(weight))
    flat = torch.tensor(
        context.original(Weight(BARE_SPECS[weight.spec.role], stored, stored.shape))
    )
    for matrix in own:
        place = _view(flat, matrix.weight)
        place.copy_(context.rounded(matrix).view(place.shape))
    return _view(flat, weight).contiguous()


def _view(flat: Tensor, weight: Weight) -> Tensor:
    shape = weight.by_head or weight.shape
    return flat.as_strided(
        shape, weight.strides or torch.empty(shape, device="meta").stride(), weight.start
    )
