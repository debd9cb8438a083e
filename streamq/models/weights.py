"""A model as logical weights: one matrix for each expert, however the source stores them."""

from dataclasses import dataclass

import msgspec

from streamq.containers.dtypes import Shape
from streamq.containers.safetensors_file import StoredTensor
from streamq.models.checkpoint import Checkpoint
from streamq.models.config import ModelConfig
from streamq.models.family import WeightSpec
from streamq.models.roles import Role, conventional_role


class Weight(msgspec.Struct, gc=False):
    spec: WeightSpec
    stored: StoredTensor
    shape: Shape
    start: int = 0  # Its first element within `stored`.
    layer: int | None = None
    expert: int | None = None
    twin: StoredTensor | None = None  # A tensor that is dropped because it should equal this one.


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    weights: list[Weight]
    dropped: dict[str, str]  # From a source tensor's name to the reason.
    config: ModelConfig | None = None

    @property
    def family_name(self) -> str | None:
        return self.config.family.name if self.config else None


def as_plain_tensors(checkpoint: Checkpoint) -> Model:
    """Each tensor as one weight, with no family to say more."""
    specs = {role: WeightSpec(role) for role in Role}
    weights = [
        Weight(specs[conventional_role(name)], stored, stored.shape)
        for name, stored in checkpoint.tensors.items()
    ]
    return Model(checkpoint, weights, {})
