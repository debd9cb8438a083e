from typing import Any

from streamq.families.parts.sigmoid_routing import SigmoidRouting
from streamq.models.config import lift_rotary_share


class Logic(SigmoidRouting):
    def respell(self, values: dict[str, Any], path: str) -> None:
        super().respell(values, path)
        lift_rotary_share(values)
