"""An output's weights as numbers."""

from dataclasses import dataclass, field, replace

from streamq.containers.dtypes import Floats
from streamq.containers.folder import Folder
from streamq.evaluation.outputs.places import Key, Place, key_of
from streamq.models.weights import Weight


@dataclass(frozen=True)
class DecodedOutput:
    """A `WeightValues`: it takes the source's weights, and gives them as the output holds them.

    Codes are decoded to float32 with no further rounding, and nothing is kept between calls.
    """

    kind: str
    weight_bytes: int  # Of all its tensors, with their scales, and without headers or tokenizer.
    notes: tuple[str, ...]
    folder: Folder
    places: dict[Key, Place] = field(repr=False)
    head_places: dict[Key, Place] = field(repr=False)

    def __call__(self, weight: Weight, rows: range | None = None) -> Floats:
        return self.places[key_of(weight)].read(self.folder, rows)

    def held_as(self, weight: Weight) -> list[Weight]:
        """The output's own weights that give it, in either use."""
        places = (each.get(key_of(weight)) for each in (self.places, self.head_places))
        return [held for place in places if place for held in place.held]

    @property
    def as_head(self) -> "DecodedOutput":
        """For a tied embedding in its use as the head, for which an output may hold a copy."""
        return replace(self, places=self.head_places) if self.head_places else self
