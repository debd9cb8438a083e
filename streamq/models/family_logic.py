"""What a family's data cannot say. A family's module subclasses this as `Logic`."""

from typing import TYPE_CHECKING, Any, NamedTuple

from streamq.containers.dtypes import Shape

if TYPE_CHECKING:
    from streamq.models.config import ModelConfig


class View(NamedTuple):
    """Where a weight lies in a stored tensor, in elements."""

    stored_shape: Shape
    start: int = 0
    strides: Shape | None = None


class FamilyLogic:
    def respell(self, values: dict[str, Any], path: str) -> None:
        """Bring a config into the family's spelling, in place, before defaults are filled in."""

    def derived(self, config: "ModelConfig", layer: int | None) -> dict[str, Any]:
        """Sizes and flags for the specs of one layer, or of none. They override the config's.

        `sparse` says whether the layer has experts.
        """
        return {}

    def prediction_layers(self, config: "ModelConfig") -> int:
        """How many layers lie under the family's `prediction_prefix`."""
        return 0

    def view(self, name: str, config: "ModelConfig") -> View:
        """`config` holds the derived values of the weight's layer."""
        raise NotImplementedError(name)

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        """config.json as the runtime wants it, without the quantization block."""
        return values
