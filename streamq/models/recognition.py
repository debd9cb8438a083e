"""Chooses the family by which a checkpoint is read: the user's, a known one, or generic rules."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.side_files import CONFIG
from streamq.errors import InputError
from streamq.models.config import read_config, text_model
from streamq.models.family import family_of
from streamq.models.generic import read_generic
from streamq.models.matching import match_family
from streamq.models.roles import Role
from streamq.models.user_family import parse_family
from streamq.models.weights import Model
from streamq.models.whole_model import refuse_single_shard, required_config


def recognize(
    checkpoint: Checkpoint, family_text: str | None, keep_prediction_layers: bool = False
) -> Model:
    given = required_config(checkpoint)
    try:
        return _recognize(checkpoint, given, family_text, keep_prediction_layers)
    except InputError:
        refuse_single_shard(checkpoint)  # Only now: one shard may hold all of the text model.
        raise


def _recognize(
    checkpoint: Checkpoint, given: dict[str, Any], family_text: str | None, keep_prediction: bool
) -> Model:
    path, model_type = checkpoint.source.folder.locate(CONFIG), text_model(given).get("model_type")
    family = family_of(model_type) if family_text is None else parse_family(family_text, "--family")
    if family is None:
        return read_generic(checkpoint, path)
    config = read_config(given, path, family)
    model = match_family(checkpoint, config, keep_prediction)
    if family_text is None:
        return model
    _refuse_hollow(model, config.layers)
    _refuse_partial_use(model)
    note = "The family comes from --family, so streamq has not tested it in a runtime."
    return replace(model, notes=(*model.notes, note))


def _refuse_hollow(model: Model, layers: int) -> None:
    kept = {weight.layer for weight in model.weights}
    absent = next((f"weight of layer {n}" for n in range(layers) if n not in kept), None)
    if not any(weight.spec.role is Role.EMBEDDING for weight in model.weights):
        absent = "embedding"
    if absent:
        raise InputError(
            f"--family: it keeps no {absent} from {model.checkpoint.source.locate()}. "
            "Check its weights, and what it drops."
        )


def _refuse_partial_use(model: Model) -> None:
    used: Counter[str] = Counter()
    regions = Counter((weight.stored.name, weight.start) for weight in model.weights)
    for weight in model.weights:
        used[weight.stored.name] += math.prod(weight.shape)
    for weight in model.weights:
        stored = weight.stored
        if used[stored.name] != math.prod(stored.shape) or regions[stored.name, weight.start] > 1:
            raise InputError(
                f"--family: its weights do not use each value of {stored.name} exactly once. "
                "Check their names and halves."
            )
