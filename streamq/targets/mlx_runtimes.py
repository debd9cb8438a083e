"""An MLX folder is for mlx-lm, for mlx-vlm or for both, and they differ in what they can run."""

from dataclasses import dataclass, replace

from msgspec.structs import replace as changed

from streamq.errors import InputError
from streamq.models.weights import Model, Weight

MLX_LM, MLX_VLM = "mlx-lm", "mlx-vlm"
_VLM_VERSION = "mlx-vlm 0.8"


@dataclass(frozen=True)
class MlxModel(Model):
    """One that is laid out otherwise than its family says."""

    prefix: str = ""
    runtime: str = ""


def for_runtime(model: Model, runtime: str | None) -> Model:
    config = model.config
    assert config
    limits, nearest = config.family.mlx, config.family.logic.nearest_in_mlx_lm(config)
    if nearest and runtime == MLX_VLM:
        return MlxModel(**vars(model), prefix="language_model.", runtime=_VLM_VERSION)
    if runtime and not limits.runtime.startswith(runtime):
        raise InputError(
            f"{config.path}: streamq writes this {config.family.name} model only for "
            f"{limits.runtime}. Leave out --runtime."
        )
    if not nearest:
        return model
    changes, loss = nearest
    config = replace(config, values=config.values | changes, _layers={})
    present = {(id(w.spec), w.layer, w.expert): w for w in model.weights}
    weights: list[Weight] = []
    latest: dict[int, Weight] = {}
    for spec, layer, expert in config.expected_weights():
        if weight := present.get((id(spec), layer, expert)):
            latest[id(spec)] = weight
            weights.append(weight)
        elif not spec.optional:
            weights.append(changed(latest[id(spec)], layer=layer))
    note = f"{limits.runtime} {loss}. For the exact model, give --runtime {MLX_VLM}."
    model = replace(model, weights=weights, config=config, notes=(*model.notes, note))
    return MlxModel(**vars(model), prefix=limits.prefix, runtime=limits.runtime)
