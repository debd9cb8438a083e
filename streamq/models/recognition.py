"""Chooses the family by which a checkpoint is read."""

from streamq.errors import InputError
from streamq.models.checkpoint import Checkpoint
from streamq.models.config import read_config, text_model
from streamq.models.family import family_names, family_of
from streamq.models.matching import match_family
from streamq.models.side_files import CONFIG
from streamq.models.weights import Model


def recognize(
    checkpoint: Checkpoint, family_text: str | None, keep_prediction_layers: bool = False
) -> Model:
    source = checkpoint.source
    if checkpoint.config is None:
        raise InputError(
            f"{source.locate()} has no {CONFIG} beside its weights, and this target needs one. "
            "Put the model's config and tokenizer files there, or use `--to safetensors`."
        )
    path, model_type = source.folder.locate(CONFIG), text_model(checkpoint.config).get("model_type")
    if (family := family_of(model_type)) is None:
        raise InputError(
            f"{path}: model_type {model_type!r} is not a family that streamq knows "
            f"({', '.join(family_names())}). `--to safetensors` quantizes any tensor file."
        )
    config = read_config(checkpoint.config, path, family)
    return match_family(checkpoint, config, keep_prediction_layers)
