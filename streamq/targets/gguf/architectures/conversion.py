"""Puts together what a GGUF file holds of a model, apart from its tokenizer."""

import importlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamq.containers.gguf_values import Value, string
from streamq.models.weights import Model
from streamq.targets.gguf.architectures.architecture import Architecture, architecture_of
from streamq.targets.gguf.architectures.limits import note_windows, refuse_unrunnable
from streamq.targets.gguf.architectures.rope import describe_rope
from streamq.targets.gguf.architectures.sheet import Sheet
from streamq.targets.gguf.architectures.tensors import arrange
from streamq.targets.target import TargetTensor


@dataclass(frozen=True)
class Converted:
    tensors: list[TargetTensor]
    metadata: dict[str, Value]  # general.architecture, and the keys under that name.
    computed: dict[str, NDArray[np.float32]]  # Tensors that come from the config.
    departures: list[str]  # Settings that llama.cpp ignores.


def convert(model: Model) -> Converted:
    architecture = architecture_of(model)
    assert model.config
    sheet = Sheet(model.config)
    _describe(sheet, architecture)
    metadata = {f"{architecture.name}.{key}": value for key, value in sheet.keys.items()}
    return Converted(
        arrange(model, architecture),
        {"general.architecture": string(architecture.name), **metadata},
        sheet.computed,
        sheet.departures,
    )


def _describe(sheet: Sheet, architecture: Architecture) -> None:
    refuse_unrunnable(sheet, architecture)
    note_windows(sheet, architecture)
    for key, setting in architecture.counts.items():
        sheet.put_count(key, sheet.config.count(setting))
    for key, setting in architecture.reals.items():
        sheet.put_real(key, sheet.real(setting))
    describe_rope(sheet, architecture.rope_scalings)
    if architecture.module:
        importlib.import_module(f"streamq.families.{architecture.module}.gguf").describe(sheet)
    # Only now, as the key for it may come from the family's module.
    if (used := sheet.keys.get("expert_used_count")) and used.value > sheet.config.experts:
        raise sheet.refusal(f"{used.value} experts for each token, out of {sheet.config.experts}")
