from typing import Any

from streamq.families.parts.sigmoid_routing import SigmoidRouting
from streamq.models.config import lift_rotary_share, stated_prediction_layers
from streamq.models.family import ModelConfig


class Logic(SigmoidRouting):
    def respell(self, values: dict[str, Any], path: str) -> None:
        super().respell(values, path)
        lift_rotary_share(values)

    def prediction_layers(self, config: ModelConfig) -> int:
        return stated_prediction_layers(config)
