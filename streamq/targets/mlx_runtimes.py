"""An MLX folder is for mlx-lm, for mlx-vlm or for both, and they differ in what they can run."""

from dataclasses import dataclass, replace
from typing import Any

from msgspec.structs import replace as changed

from streamq.errors import InputError
from streamq.families.towers import with_tower
from streamq.families.towers.tower import Tower
from streamq.models.config import text_model
from streamq.models.weights import Model, Weight
from streamq.targets.config_file import without_source_path
from streamq.targets.target import SourceOptions

MLX_LM, MLX_VLM = "mlx-lm", "mlx-vlm"
_VLM_VERSION = "mlx-vlm 0.8"


@dataclass(frozen=True)
class MlxModel(Model):
    """One that is laid out otherwise than its family says."""

    prefix: str = ""
    runtime: str = ""
    tower: Tower | None = None


def for_runtime(model: Model, given: SourceOptions) -> Model:
    config, runtime = model.config, given.runtime
    assert config
    if given.keeps_tower:
        seeing, tower = with_tower(model, for_gguf=False)
        if tower and (tower.in_mlx_lm or runtime != MLX_LM):
            own = config.family.mlx.runtime if tower.in_mlx_lm else _VLM_VERSION
            return MlxModel(**vars(seeing), runtime=own, tower=tower)
        model = model if tower else seeing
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
            weights.append(changed(latest[id(spec)], layer=layer, is_copy=True))
    note = f"{limits.runtime} {loss}. For the exact model, give --runtime {MLX_VLM}."
    model = replace(model, weights=weights, config=config, notes=(*model.notes, note))
    return MlxModel(**vars(model), prefix=limits.prefix, runtime=limits.runtime)


def wrapper_config(tower: Tower, text_only: dict[str, Any]) -> dict[str, Any]:
    """The source's own, around the text model as mlx-lm reads it."""
    given = without_source_path(tower.outer.values)
    text = dict(text_only.get("text_config", text_only)) | tower.mlx_text
    text["model_type"] = text_model(given).get("model_type", text["model_type"])
    text.pop("architectures", None)
    given.pop("audio_config", None)
    # mlx-lm's wrappers put their own default in the text model's place.
    outer = {key: text[key] for key in ("tie_word_embeddings", "vocab_size") if key in text}
    vision = without_source_path(tower.config.values)
    return given | outer | {"text_config": text, "vision_config": vision}
