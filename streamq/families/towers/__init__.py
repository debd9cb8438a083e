"""Vision towers. Each module has the wrappers' model types, their defaults, and `describe`."""

import importlib
import pkgutil
import re
from dataclasses import replace
from types import ModuleType

from streamq.errors import InputError
from streamq.families.towers.tower import Tower
from streamq.models.roles import TOWER
from streamq.models.weights import Model


def _module_for(model_type: object) -> ModuleType | None:
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "tower")
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return next((module for module in modules if model_type in module.WRAPPERS), None)


def _tower_of(model: Model, for_gguf: bool) -> Tower | str | None:
    """None if the model has none, and the reason if it has one that cannot be kept."""
    checkpoint, given = model.checkpoint, model.checkpoint.config or {}
    if not isinstance(given.get("vision_config"), dict) or not model.dropped:
        return None
    module = _module_for(given.get("model_type"))
    if module is None or checkpoint.is_mlx or not (model.config and model.config.family.weights):
        return None
    tower = Tower(model, module.DEFAULTS, module.RENAMES, for_gguf)
    if not tower.is_present:
        return None
    try:
        module.describe(tower)
        tower.refuse_leftovers()
    except InputError as error:
        return str(error)
    return tower


def with_tower(model: Model, for_gguf: bool) -> tuple[Model, Tower | None]:
    """Its tensors no longer count as dropped. If it cannot be kept, their reason says why."""
    found = _tower_of(model, for_gguf)
    if isinstance(found, str):
        why = f"the vision tower cannot be kept, since {found.rstrip('.')}"
        dropped = {n: why if re.match(TOWER, n) else own for n, own in model.dropped.items()}
        return replace(model, dropped=dropped), None
    if found is None:
        return model, None
    kept = {weight.stored.name for weight in found.mlx.values()}
    return replace(model, dropped={n: w for n, w in model.dropped.items() if n not in kept}), found
