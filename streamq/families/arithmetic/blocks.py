"""A model's weights and arithmetic by layer, from headers alone."""

import importlib
from types import ModuleType

from streamq.errors import InputError
from streamq.families.arithmetic.layer import Block, LayerSpec
from streamq.families.matching import match_family
from streamq.families.registry import FOLDER, family_of, load_family
from streamq.models.config import read_config
from streamq.models.family import ModelConfig
from streamq.models.weights import Model


def estimated_types() -> list[str]:
    return sorted(path.parent.name for path in FOLDER.glob("*/arithmetic.py"))


def _arithmetic(name: object) -> ModuleType | None:
    known = name in estimated_types()
    return importlib.import_module(f"streamq.families.{name}.arithmetic") if known else None


def blocks_of(model: Model) -> dict[int | None, Block]:
    """Empty unless we know what the model computes: a guess would mislead the search."""
    try:
        return _blocks(model)
    except InputError:
        return {}


def _blocks(model: Model) -> dict[int | None, Block]:
    config, weights = model.config, model.weights
    if not config or not (arithmetic := _arithmetic(config.family.name)):
        return {}
    laid_out_as = getattr(arithmetic, "LAID_OUT_AS", None)  # For a type that generic rules read.
    if laid_out_as and not config.family.weights:
        config = read_config(
            config.values, config.path, load_family(laid_out_as), config.model_type
        )
        weights = match_family(model.checkpoint, config).weights
    elif config.family != family_of(config.family.name):  # The user's own, or generic rules.
        return {}
    specs = [arithmetic.layer_spec(config.at(n), n) for n in range(config.layers)]
    if not all(_can_run(spec, config, n) for n, spec in enumerate(specs)):
        return {}
    blocks = {n: Block(specs[n or 0]) for n in (None, *range(config.layers))}
    keys = {id(spec): key for key, spec in config.specs.items()}
    for weight in weights:
        if block := blocks.get(weight.layer):  # Prediction layers have none.
            block.weights[keys[id(weight.spec)]].append(weight)
    return blocks


def _can_run(spec: LayerSpec, config: ModelConfig, layer: int) -> bool:
    routes = not config.at(layer).values["sparse"] or (
        0 < spec.routed <= config.experts
        and config.experts % spec.groups == 0
        and spec.kept_groups <= spec.groups
    )
    turns = int(spec.rotary * spec.turning) <= spec.rotary <= spec.head_size and spec.theta >= 1
    return routes and turns
