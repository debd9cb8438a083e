"""A family as llama.cpp knows it: the files in families/, each named after streamq's family."""

import functools
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from streamq.checkpoints.side_files import CONFIG
from streamq.errors import InputError
from streamq.models.config import text_model
from streamq.models.family import family_of, load_family
from streamq.models.weights import Model

_FOLDER = Path(__file__).parents[3] / "families"


class Architecture(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    # From the family's weight keys to names, less "blk.N.". Two that share a name are fused.
    tensors: dict[str, str]
    counts: dict[str, str]  # From a metadata key, less the architecture's name, to a config key.
    reals: dict[str, str]
    requires: dict[str, Any]  # Config values that llama.cpp takes for granted.
    rope_scalings: tuple[str, ...]
    paired: tuple[str, ...] = ()  # Weights whose rows are reordered for a rope over adjacent pairs.
    unquantized: tuple[str, ...] = ()  # Matrices that llama.cpp never quantizes, besides routers.
    ignored_window: str | None = None  # The config key that turns on a window llama.cpp lacks.
    derives_head_dim: bool = False
    module: str | None = None  # The file in families/ whose `describe` adds what data cannot say.


def architecture_of(model: Model) -> Architecture:
    known = sorted(path.parent.name for path in _FOLDER.glob("*/gguf.toml"))
    name, source = model.family_name, model.checkpoint.source
    if model.config and name in known and model.config.family == load_family(name):
        return _load(name)
    kind = text_model(model.checkpoint.config or {}).get("model_type")
    is_overridden = (usual := family_of(kind)) and usual.name in known
    cause = "a family from --family" if is_overridden else f"model_type {kind!r:.60}"
    raise InputError(
        f"{source.folder.locate(CONFIG)}: streamq has no GGUF layout for {cause}, only for "
        f"{', '.join(known)}. Convert the model with llama.cpp's convert_hf_to_gguf.py and give "
        "that file as the source, or choose another target with --to."
    )


@functools.cache
def _load(family: str) -> Architecture:
    return msgspec.convert(_read(family), Architecture)


def _read(name: str) -> dict[str, Any]:
    """A file's tables add to those of the files that it extends; its other values replace."""
    file = f"parts/{name[1:]}_gguf.toml" if name.startswith("_") else f"{name}/gguf.toml"
    own = tomllib.loads((_FOLDER / file).read_text(encoding="utf-8"))
    merged: dict[str, Any] = {}
    for layer in (*map(_read, own.pop("extends", [])), own):
        for key, value in layer.items():
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    return merged
