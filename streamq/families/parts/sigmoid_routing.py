"""The logic that goes with sigmoid_routing.family.toml."""

from typing import Any

from streamq.models.family import FamilyLogic, ModelConfig, beyond_mlx


class SigmoidRouting(FamilyLogic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        # Null switches these off, so they cannot be among the defaults, which replace a null.
        values.setdefault("n_shared_experts", 1)
        values["norm_topk_prob"] = bool(values.get("norm_topk_prob", True))

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        first = config.count_or_zero("first_k_dense_replace")
        return {} if layer is None else {"sparse": layer >= first}

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        if values["num_experts_per_tok"] == 1 and values["norm_topk_prob"]:
            # It would load, and leave the one score unnormalized.
            raise beyond_mlx(values["model_type"], "num_experts_per_tok = 1 and norm_topk_prob")
        # Given 0, mlx-lm looks for shared experts of no width.
        return values | {"n_shared_experts": values["n_shared_experts"] or None}
