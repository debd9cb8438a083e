from typing import Any

from streamq.models.config import FULL, SLIDING, spell_out_layer_types
from streamq.models.family import FamilyLogic, beyond_mlx

# What transformers uses where the config says nothing. mlx-lm would not scale at all.
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class Logic(FamilyLogic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        spell_out_layer_types(values, path, SLIDING, 2)
        if values.get("rope_parameters") is None:
            if not values.get("rope_scaling"):
                values["rope_scaling"] = dict(_YARN)
            # Or else an unscaled rope would be written as null, which reads back as the above.
            values["rope_parameters"] = values["rope_scaling"]

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        if set(values["layer_types"]) != {FULL, SLIDING}:
            raise beyond_mlx("gpt_oss", "only one kind of layer in layer_types")
        return values
