"""Changes to streamq's own choices since jobs were first stored.

A job's settings name the updates that it has. One that began without an update goes on without
it, also in a repair. One that an update would not change does not name it, and so keeps the
fingerprint that it always had.
"""

import dataclasses
from collections.abc import Mapping

from msgspec.structs import replace

from streamq.models.gguf_model import GgufModel
from streamq.models.weights import Model
from streamq.planning.settings import NEWER_LLAMA_CPP, SHARED_IMPORTANCE, Settings
from streamq.recipes.presets import preset_choices
from streamq.targets import TARGETS


def offered(to: str, imatrix: str | None, repeated: Settings) -> tuple[str, ...]:
    """To a new job. What it takes from a manifest, it repeats as that run did it."""
    is_new_to_gguf = repeated.to != "gguf"
    is_offered = {
        NEWER_LLAMA_CPP: to == "gguf" and (is_new_to_gguf or NEWER_LLAMA_CPP in repeated.updates),
        SHARED_IMPORTANCE: imatrix != repeated.imatrix or SHARED_IMPORTANCE in repeated.updates,
    }
    return tuple(update for update, applies in is_offered.items() if applies)


def as_begun(settings: Settings, identity: Mapping[str, str]) -> Settings:
    """With only the updates of the job that has this identity."""
    return replace(settings, updates=tuple(name for name in settings.updates if name in identity))


def without(settings: Settings, update: str) -> Settings:
    return replace(settings, updates=tuple(name for name in settings.updates if name != update))


def for_llama_cpp(model: Model, settings: Settings) -> Model:
    """The model under the rules of the llama.cpp that the job follows."""
    if isinstance(model, GgufModel) and NEWER_LLAMA_CPP not in settings.updates:
        return dataclasses.replace(model, as_build_9222=True, metadata_since_9222={})
    return model


def without_idle_llama_cpp(model: Model, settings: Settings) -> Settings:
    older = without(settings, NEWER_LLAMA_CPP)
    if older == settings or not isinstance(model, GgufModel):
        return older
    is_same = _choices(model, settings) == _choices(for_llama_cpp(model, older), older)
    return older if is_same and not model.metadata_since_9222 else settings


def _choices(model: Model, settings: Settings) -> object:
    tensors = TARGETS[settings.to].arrange(model)
    presets = [preset_choices(r.preset, model, tensors) for r in settings.recipes if r.preset]
    return [
        tensor.refusal or [choices[index].codec for choices in presets]
        for index, tensor in enumerate(tensors)
    ]
