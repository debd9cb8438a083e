"""What a preset may know of an output tensor, and of its model."""

from typing import Protocol

from streamq.codecs.codec import Codec
from streamq.containers.dtypes import Shape
from streamq.errors import InputError
from streamq.models.family import ModelConfig
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight
from streamq.recipes.recipe import Preset


class Candidate(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def role(self) -> Role: ...

    @property
    def weights(self) -> list[Weight]: ...

    @property
    def refusal(self) -> str | None: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def source_codec(self) -> Codec | None: ...


def config_for(preset: Preset, model: Model) -> ModelConfig:
    if model.config is None:
        raise InputError(
            f"{preset.name} needs to know a model's layers, and this target takes its tensors as "
            "they come. Use --to mlx, or give the codecs with --rule."
        )
    return model.config
