"""A checkpoint for transformers holds weights under any of the family's names.

Its experts may also have been cut out of their fused tensors, into linear layers of their own.
"""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.evaluation.outputs.places import MisfitError, Place, with_shape
from streamq.families.matching import place, stored_forms
from streamq.models.roles import NUMBERED_NAMES
from streamq.models.weights import Model, Weight

_EXPERTS = re.compile(r"\.(?:experts|input_linear|output_linear)\.|(?<=\.moe)\.")
_PROJECTION = re.compile(r"(gate|up|down)(?=_proj|$)")


class ModuleFinder:
    def __init__(self, output: Checkpoint, model: Model) -> None:
        assert model.config
        self.config, self.family = model.config, model.config.family
        self.tensors = {self.family.renamed(n): stored for n, stored in output.tensors.items()}
        self.shares_names = not model.checkpoint.is_mlx

    def __call__(self, weight: Weight) -> Place:
        added = weight.add - weight.spec.add
        own_name = self.family.renamed(weight.stored.name)
        if self.shares_names and (stored := self.tensors.get(own_name)):
            held = replace(weight, stored=with_shape(stored, weight.stored.shape))
            return Place((held,), added)
        if other := self._in_another_form(weight):
            return Place((other,), added)
        if weight.expert is not None and (cut := self._cut_out(weight, own_name)):
            return cut
        raise MisfitError(f"{own_name} is missing")

    def _in_another_form(self, weight: Weight) -> Weight | None:
        spec, layer, expert = weight.spec, weight.layer, weight.expert
        if not self.family.weights:  # Generic rules know no other names.
            return None
        for template, form in stored_forms(self.family, spec, is_mlx=False).items():
            if stored := self.tensors.get(self.config.name_of(template, layer, expert)):
                found = place(self.config, replace(spec, half=form.half), form.spelling, layer)
                start = found.start + (expert or 0) * (found.expert_stride or 0)
                with_shape(stored, found.stored_shape)
                return Weight(spec, stored, found.shape, start, strides=found.strides)
        return None

    def _cut_out(self, weight: Weight, own_name: str) -> Place | None:
        spec = weight.spec
        if not (match := _PROJECTION.search(spec.role.value) or _PROJECTION.search(spec.mlx_name)):
            return None
        kinds = ("gate", "up") if spec.interleaved else (match[1],)
        held = [next(self._linear_layers(weight, own_name, kind), None) for kind in kinds]
        if None in held:
            return None
        # An interleaved tensor is cut in halves like any other, so each holds rows of both.
        order = (lambda rows: 2 * rows + spec.half) if spec.interleaved else None
        return Place(tuple(filter(None, held)), row_order=order)

    def _linear_layers(self, weight: Weight, own_name: str, kind: str) -> Iterator[Weight]:
        spec = weight.spec
        others = (self.config.name_of(n, weight.layer, 0) for n in (*spec.names, *spec.fused))
        ending = "weight" if len(weight.shape) > 1 else "bias"
        for name in (own_name, *others):
            for module in (f"{kind}_proj", NUMBERED_NAMES[f"{kind}_proj"]):
                cut = f"{_EXPERTS.split(name)[0]}.experts.{weight.expert}.{module}.{ending}"
                if stored := self.tensors.get(cut):
                    yield Weight(spec, with_shape(stored, weight.shape), weight.shape)
