from typing import Any

from streamq.models.family import FamilyLogic, ModelConfig


class Logic(FamilyLogic):
    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        if layer is None:
            return {}
        skipped = (layer + 1) % config.count("decoder_sparse_step")
        return {"sparse": not skipped and layer not in config.values["mlp_only_layers"]}
