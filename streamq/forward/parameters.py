"""Which of our weights make each of transformers' parameters."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from streamq.containers.dtypes import Floats
from streamq.errors import bulleted
from streamq.families.matching import Placement, Spelling, place
from streamq.forward.skeleton import Skeleton, cannot_run
from streamq.models.weights import Model, Weight, WeightValues

# Like `WeightValues`, but in torch and for whole weights. The tensors may carry gradients.
WeightTensors = Callable[[Weight], Tensor]

_UP_TO_LAYER = re.compile(r"^.*?(^|\.)\d+\.")
_STACKING = {"MergeModulelist", "Concatenate"}


def as_tensor(values: Floats) -> Tensor:
    """Copies only what torch cannot use as it is."""
    return torch.from_numpy(np.require(values, np.float32, ["C", "A", "W"]))


def tensors_of(values: WeightValues) -> WeightTensors:
    return lambda weight: as_tensor(values(weight))


@dataclass
class Parameter:
    """A parameter or a stored buffer. Most are one weight; a few hold several, as views."""

    like: Tensor  # On the meta device.
    weights: list[Weight] = field(default_factory=list)
    views: list[Placement] = field(default_factory=list)

    def assemble(self, tensors: WeightTensors) -> Tensor:
        if not self.views:
            (weight,) = self.weights
            whole = tensors(weight)
            if shift := weight.spec.add - weight.add:  # An MLX source has shifted its norms.
                whole = whole - shift
            return whole.to(self.like.dtype)
        parts = [tensors(weight) for weight in self.weights]
        if len(parts) == 1 and self.views[0].strides is None:
            return parts[0].reshape(self.like.shape)
        whole = parts[0].new_empty(self.like.shape)
        for part, view in zip(parts, self.views, strict=True):
            whole.as_strided(view.shape, view.strides or part.stride(), view.start).copy_(part)
        return whole


class ParameterMatcher:
    """Goes by the names in a family's file, and by transformers' own renamings of them."""

    def __init__(self, model: Model, skeleton: Skeleton) -> None:
        self._model = model
        steps = get_model_conversion_mapping(skeleton.whole)
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]

    def match(
        self, place_name: str, wanted: dict[str, Tensor], weights: Sequence[Weight]
    ) -> dict[str, Parameter]:
        """Every one of `wanted` gets its weights, and every weight its place."""
        found = {name: Parameter(like) for name, like in wanted.items()}
        problems = []
        for weight in weights:
            name = next((name for name in self._names(weight) if name in found), None)
            if name is None:
                problems.append(f"{weight.stored.name} has no parameter")
            elif problem := self._add(found[name], weight):
                problems.append(f"{weight.stored.name} {problem}")
        problems += [
            f"{place_name}{name} has no weight"
            for name, parameter in found.items()
            if sum(int(np.prod(w.shape)) for w in parameter.weights) != parameter.like.numel()
        ]
        if problems:
            cause = f"its model differs from the checkpoint:{bulleted(problems)}So it is refused"
            raise cannot_run(self._model, cause)
        return found

    def refuse_rearranged(self, expert: Weight) -> None:
        if steps := self._operations(expert) - _STACKING:
            cause = f"it rearranges {expert.stored.name} as it loads ({min(steps)})"
            raise cannot_run(self._model, cause)

    def _add(self, parameter: Parameter, weight: Weight) -> str | None:
        assert self._model.config
        shape = weight.shape
        if weight.spec.view:
            parameter.views.append(
                place(self._model.config, weight.spec, Spelling.OWN, weight.layer)
            )
            shape = parameter.views[-1].stored_shape
        parameter.weights.append(weight)
        if steps := self._operations(weight):
            return f"is rearranged as it loads ({min(steps)})"
        if shape != tuple(parameter.like.shape):
            return f"is {list(shape)}, not {list(parameter.like.shape)}"
        return None

    def _renamed(self, name: str) -> str:
        for renaming in self._renamings:
            name = renaming.rename_source_key(name)[0]
        return name

    def _operations(self, weight: Weight) -> set[str]:
        name = self._renamed(weight.stored.name)
        used = (each for each in self._converters if each.rename_source_key(name)[1] is not None)
        return {type(step).__name__ for converter in used for step in converter.operations}

    def _names(self, weight: Weight) -> Iterator[str]:
        """Within its layer, or within the decoder."""
        for template in weight.spec.names:
            spelled = template.format(layer=weight.layer)
            for name in (self._renamed(spelled), spelled):
                if weight.layer is None:
                    yield from (name, name.partition(".")[2])
                else:
                    yield _UP_TO_LAYER.sub("", name, count=1)


def stored_in(module: nn.Module, without: Sequence[nn.Module] = ()) -> dict[str, Tensor]:
    """What a checkpoint holds for the module, apart from those of its parts."""
    skipped = tuple(
        f"{path}." for path, part in module.named_modules() if any(part is each for each in without)
    )
    return {name: t for name, t in module.state_dict().items() if not name.startswith(skipped)}
