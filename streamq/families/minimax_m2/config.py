from typing import Any

from streamq.models.config import lift_rotary_share
from streamq.models.family import FamilyLogic, bad_setting
from streamq.models.rope import SHARE


class Logic(FamilyLogic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        """mlx-lm and the maker count the channels that turn, and transformers has their share."""
        lift_rotary_share(values)
        size, channels = values.get("head_dim") or 128, values.get("rotary_dim")
        for key, value in {
            "head_dim": size,
            "rotary_dim": channels,
            SHARE: values.get(SHARE),
        }.items():
            if value is not None and not (type(value) in (int, float) and 0 < value < 2**20):
                raise bad_setting(path, key, value, "a positive number")
        if values.get(SHARE) is None:
            values[SHARE] = (channels or size) / size
        values["rotary_dim"] = int(size * values[SHARE])
