"""Changes to streamq's own choices since jobs were first stored.

A job's settings name the updates that it has. One that began without an update goes on without
it, also in a repair. One that an update would not change does not name it, and so keeps the
fingerprint that it always had.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from streamq.checkpoints.card import Card
from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.module_folders import is_module_file
from streamq.codecs.codec import Codec
from streamq.containers.limits import JSON_ERRORS
from streamq.families.gguf_architecture import is_newer
from streamq.models.gguf_model import GgufModel
from streamq.models.weights import Model
from streamq.planning.settings import (
    AUTO,
    CARD,
    DRAWN_TEXT,
    IMATRIX_FILE,
    LOW_BIT_BUDGETS,
    MODULE_FOLDERS,
    MORE_FAMILIES,
    NEWER_LLAMA_CPP,
    RTN,
    SECOND_SEARCH,
    SHARED_IMPORTANCE,
    SUITED_TO_VLLM,
    WITH_METADATA,
    WITH_TOWER,
    Settings,
)
from streamq.recipes.presets import preset_choices
from streamq.targets import TARGETS
from streamq.targets.target import VLLM, Decision, ImatrixFile

_Stored = TypeVar("_Stored")


def offered(
    to: str, imatrix: str | None, repeated: Settings, tower: bool, budget: bool
) -> tuple[str, ...]:
    """To a new job. The codecs and the rounding that it takes from a manifest stay that run's."""
    is_new_to_gguf = repeated.to != "gguf"
    is_new_to_search = repeated.method in (AUTO, RTN) or not is_new_to_gguf
    is_offered = {
        NEWER_LLAMA_CPP: to == "gguf" and (is_new_to_gguf or NEWER_LLAMA_CPP in repeated.updates),
        SHARED_IMPORTANCE: imatrix != repeated.imatrix or SHARED_IMPORTANCE in repeated.updates,
        SUITED_TO_VLLM: to in TARGETS and VLLM in TARGETS[to].runtimes,
        MODULE_FOLDERS: to in TARGETS and TARGETS[to].copies_side_files,
        MORE_FAMILIES: True,
        WITH_TOWER: tower and to in TARGETS and TARGETS[to].keeps_towers,
        LOW_BIT_BUDGETS: budget or LOW_BIT_BUDGETS in repeated.updates,
        SECOND_SEARCH: to != "gguf" and (is_new_to_search or SECOND_SEARCH in repeated.updates),
        WITH_METADATA: to == "gguf" and (is_new_to_gguf or WITH_METADATA in repeated.updates),
    }
    return tuple(update for update, applies in is_offered.items() if applies)


def as_begun(settings: Settings, identity: Mapping[str, str]) -> Settings:
    """With only the updates of the job that has this identity, and with its description."""
    return replace(
        settings,
        updates=tuple(name for name in settings.updates if name in identity),
        card=_stored(identity.get(CARD), Card),
        imatrix_file=_stored(identity.get(IMATRIX_FILE), ImatrixFile),
    )


def _stored(text: str | None, kind: type[_Stored]) -> _Stored | None:
    try:
        return msgspec.json.decode(text, type=kind) if text else None
    except JSON_ERRORS:  # The identities then differ, and the job says so.
        return None


def without_idle_metadata(settings: Settings) -> Settings:
    if WITH_METADATA in settings.updates and (settings.card or settings.imatrix_file):
        return settings
    return replace(without(settings, WITH_METADATA), card=None, imatrix_file=None)


def without(settings: Settings, update: str) -> Settings:
    return replace(settings, updates=tuple(name for name in settings.updates if name != update))


def with_drawn_text(settings: Settings, is_used: bool) -> Settings:
    """Only the tokens show whether a tuning has this update, so it is not offered beforehand."""
    older = without(settings, DRAWN_TEXT)
    return replace(older, updates=(*older.updates, DRAWN_TEXT)) if is_used else older


def as_searched(codec: Codec, settings: Settings) -> Codec:
    return codec if SECOND_SEARCH in settings.updates else codec.with_first_search()


def for_llama_cpp(model: Model, settings: Settings) -> Model:
    """The model under the rules of the llama.cpp that the job follows."""
    if isinstance(model, GgufModel) and NEWER_LLAMA_CPP not in settings.updates:
        return dataclasses.replace(model, as_build_9222=True)
    return model


def _without_idle_llama_cpp(model: Model, settings: Settings) -> Settings:
    older = without(settings, NEWER_LLAMA_CPP)
    if older == settings or not isinstance(model, GgufModel):
        return older
    is_same = _choices(model, settings) == _choices(for_llama_cpp(model, older), older)
    return older if is_same and not model.metadata_since_9222 else settings


def _choices(model: Model, settings: Settings) -> object:
    tensors = [tensor for tensor in TARGETS[settings.to].arrange(model) if not tensor.in_tower]
    presets = [preset_choices(r.preset, model, tensors) for r in settings.recipes if r.preset]
    return [
        tensor.refusal or [choices[index].codec for choices in presets]
        for index, tensor in enumerate(tensors)
    ]


def suits_vllm(settings: Settings) -> bool:
    return settings.runtime == VLLM if settings.runtime else SUITED_TO_VLLM in settings.updates


def without_idle_vllm(model: Model, decisions: Sequence[Decision], settings: Settings) -> Settings:
    """A job that names its runtime needs no update to say what it suits."""
    is_used = SUITED_TO_VLLM in settings.updates and not settings.runtime
    if is_used and TARGETS[settings.to].adapts_to_vllm(model, decisions):
        return settings
    return without(settings, SUITED_TO_VLLM)


def with_offered_families(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    if MORE_FAMILIES in settings.updates or not is_newer(checkpoint):
        return checkpoint
    return dataclasses.replace(checkpoint, has_first_families=True)


def with_offered_folders(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """Without the folders that modules.json names, for a job that does not copy them."""
    left_out = list(filter(is_module_file, checkpoint.side_files))
    if not left_out or MODULE_FOLDERS in settings.updates:
        return checkpoint
    if not TARGETS[settings.to].copies_side_files:
        return checkpoint
    return dataclasses.replace(
        checkpoint,
        side_files={n: entry for n, entry in checkpoint.side_files.items() if n not in left_out},
        module_gaps=(f"an earlier streamq began this job, without {', '.join(left_out)}",),
    )


def without_idle(model: Model, settings: Settings) -> Settings:
    """Of the updates whose effect the model alone shows."""
    is_idle = {
        MODULE_FOLDERS: not any(map(is_module_file, model.checkpoint.side_files)),
        MORE_FAMILIES: not is_newer(model.checkpoint),
        WITH_TOWER: not TARGETS[settings.to].has_tower(model),
    }
    kept = tuple(name for name in settings.updates if not is_idle.get(name))
    return _without_idle_llama_cpp(model, without_idle_metadata(replace(settings, updates=kept)))
