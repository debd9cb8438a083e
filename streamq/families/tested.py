"""Which model types have been run, for the targets that take any type under its own names."""

import functools
import tomllib
from collections.abc import Sequence

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.families.registry import FOLDER, family_in, family_of
from streamq.models.config import model_type_of


@functools.cache
def tested_types() -> dict[str, list[str]]:
    return tomllib.loads((FOLDER / "tested.toml").read_text(encoding="utf-8"))


def untested_type(checkpoint: Checkpoint, lists: Sequence[str]) -> str | None:
    """That of the model or of its wrapper, if it has no family, and none of these lists has it."""
    if checkpoint.config is None:
        return None
    family = family_in(checkpoint.config)
    if family and checkpoint.config.get("model_type") in family.wrappers:
        return None
    tested = {name for each in lists for name in tested_types()[each]}
    inner = model_type_of(checkpoint)
    names = (str(checkpoint.config.get("model_type") or inner), inner)
    return next((name for name in names if name not in tested and not family_of(name)), None)
