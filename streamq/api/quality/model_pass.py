"""What any pass over a model starts from. It refuses all that it can before torch is imported."""

import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from streamq.checkpoints.checkpoint import read_checkpoint
from streamq.checkpoints.side_files import CONFIG
from streamq.checkpoints.source import download, find_source
from streamq.containers.locations import Location, local_path
from streamq.engine.runners.resources import Resources
from streamq.errors import InputError, explained_os_errors
from streamq.families.recognition import recognize
from streamq.forward import check_requirements
from streamq.models.weights import Model, WeightValues, read_values
from streamq.planning.options import read_family
from streamq.sizes import parse_size

if TYPE_CHECKING:
    from streamq.forward.tokens import Sequences

_MOST_TOKENS = 2**24  # An imatrix counts them in float32.


@dataclass(frozen=True)
class ModelPass:
    model: Model
    values: WeightValues
    sequences: "Sequences"
    cap: int | None


def prepare_pass(
    source: Location,
    text: Location | None,
    tokens: int,
    context: int,
    family: Location | None,
    revision: str | None,
    memory: int | str | None,
    workers: int | None,
) -> ModelPass:
    Resources(memory, workers)  # It checks both.
    for option, count in (("--tokens", tokens), ("--context", context)):
        if not 2 <= count <= _MOST_TOKENS:
            raise InputError(f"{option} {count} is not a whole number from 2 to {_MOST_TOKENS:,}.")
    check_requirements(text)
    with explained_os_errors(os.fspath(source)):
        model = _read_model(source, family, revision)
        import torch

        from streamq.forward.tokens import random_sequences, text_sequences

        if workers:
            torch.set_num_threads(workers)
        if text is None:
            sequences = random_sequences(model, tokens, context)
        else:
            sequences = text_sequences(model, local_path(text), tokens, context)
    sequences.warnings.extend(model.checkpoint.source.notes)
    cap = None if memory is None else parse_size(memory, "--memory")
    return ModelPass(model, partial(read_values, model.checkpoint.source.folder), sequences, cap)


def _read_model(source: Location, family: Location | None, revision: str | None) -> Model:
    family_text = None if family is None else read_family(family)
    checkpoint = read_checkpoint(find_source(source, revision))
    if checkpoint.config is None:
        raise InputError(
            f"{checkpoint.source.locate()} cannot be run. Give the model as safetensors, in a "
            f"folder with its {CONFIG} and tokenizer."
        )
    model = recognize(checkpoint, family_text)
    if checkpoint.source.needs_download:
        from streamq.forward.skeleton import build_skeleton

        build_skeleton(model)  # It refuses what transformers cannot run.
        local = download(checkpoint.source, revision, checkpoint.needed_files)
        return recognize(read_checkpoint(local), family_text)
    return model
