"""Every name by which a rule may know a weight: the output's, the source's, and the family's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from streamq.checkpoints.name_search import NameSearch
from streamq.models.weights import Model, TargetTensor, Weight
from streamq.recipes.patterns import names_matching

WeightIndex = tuple[int, int]  # An output tensor, and one of its weights.
WHOLE = -1  # In place of a weight: all of them.


class NameIndex:
    def __init__(self, model: Model, tensors: Sequence[TargetTensor]) -> None:
        self._model, self._tensors = model, tensors

    @cached_property
    def places(self) -> dict[str, list[WeightIndex]]:
        places: dict[str, list[WeightIndex]] = defaultdict(list)
        for index, tensor in enumerate(self._tensors):
            each = [set(self._names(weight)) for weight in tensor.weights]
            shared = each[0] & each[-1] | {tensor.name}
            for name in shared:
                places[name].append((index, WHOLE))
            for number, names in enumerate(each):
                for name in names - shared:
                    places[name].append((index, number))
        return dict(places)

    def exactly(self, name: str) -> list[WeightIndex]:
        if found := self.places.get(name) or self.places.get(f"{name}.weight"):
            return found
        # The recipe's model may have had a multimodal wrapper that ours lacks.
        usual = self._model.config.family.renamed(name) if self._model.config else name
        return self.places.get(usual) or self.places.get(f"{usual}.weight", [])

    def matching(self, pattern: str, search: NameSearch) -> list[WeightIndex]:
        names = names_matching(pattern, self.places, search)
        return [place for name in names for place in self.places[name]]

    @cached_property
    def outputs(self) -> dict[str, int]:
        return {tensor.name: index for index, tensor in enumerate(self._tensors)}

    def searched(self, regex: str, search: NameSearch) -> list[WeightIndex]:
        return [(self.outputs[name], WHOLE) for name in search.filter(regex, self.outputs)]

    def _names(self, weight: Weight) -> Iterator[str]:
        yield weight.stored.name
        if config := self._model.config:
            # A recipe may be written for a checkpoint that stores the same experts another way.
            for template in weight.spec.names + weight.spec.fused:
                yield config.name_of(template, weight.layer, weight.expert)
