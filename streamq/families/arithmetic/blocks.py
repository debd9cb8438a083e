"""A model's weights and settings by layer, from headers alone. It imports no kernel."""

import importlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from streamq.errors import InputError
from streamq.families.arithmetic.settings import Settings, is_known, settings_of
from streamq.families.matching import match_family
from streamq.families.registry import load_family
from streamq.models.config import read_config
from streamq.models.weights import Model, Weight

PROBES = 64
WINDOW = 2**21  # The values that a thread reads at once.

_LOOKED_UP = ("layer_input_embedding",)  # No activation ever meets it.
_LIKE_LLAMA = ("granite", "ministral", "mistral")  # They have no family file.


@dataclass
class Block:
    """A layer, or what lies outside the layers. Its keys are those of the family's file."""

    settings: Settings
    weights: dict[str, list[Weight]] = field(default_factory=lambda: defaultdict(list))

    @property
    def measured(self) -> dict[str, Weight]:
        """The weights whose inputs the pass notes. The first expert stands for all."""
        return {key: own[0] for key, own in self.weights.items() if key not in _LOOKED_UP}


def estimated_types() -> list[str]:
    return sorted(path.parent.name for path in Path(__file__).parents[1].glob("*/arithmetic.py"))


def _arithmetic(name: object) -> ModuleType | None:
    known = name in estimated_types()
    return importlib.import_module(f"streamq.families.{name}.arithmetic") if known else None


def search_is_default(model_type: object) -> bool:
    """By the text config's own model_type: a family also covers types that share its layout."""
    return getattr(_arithmetic(model_type), "SEARCH_IS_DEFAULT", False)


def blocks_of(model: Model) -> dict[int | None, Block]:
    """Empty unless we know what the model computes: a guess would mislead the search."""
    try:
        return _blocks(model)
    except InputError:
        return {}


def _blocks(model: Model) -> dict[int | None, Block]:
    config, weights = model.config, model.weights
    if not config or not is_known(name := config.family.name):
        return {}
    if name in _LIKE_LLAMA and not config.family.weights:
        config = read_config(config.values, config.path, load_family("llama"))
        weights = match_family(model.checkpoint, config).weights
    elif name in _LIKE_LLAMA or config.family != load_family(name):  # It is the user's own.
        return {}
    blocks = {n: Block(settings_of(name, config, n or 0)) for n in (None, *range(config.layers))}
    keys = {id(spec): key for key, spec in config.family.weights.items()}
    for weight in weights:
        if block := blocks.get(weight.layer):  # Prediction layers have none.
            block.weights[keys[id(weight.spec)]].append(weight)
    return blocks
