"""Lays tensors out in one GGUF file, or in llama.cpp's split files."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from streamq.checkpoints.gguf import ARCHITECTURE
from streamq.codecs.ggml import GgmlCodec
from streamq.containers.dtypes import Shape
from streamq.containers.ggml_types import GGML_TYPES, TYPE_IDS, tensor_bytes
from streamq.containers.gguf_file import ALIGNMENT, lay_out
from streamq.containers.gguf_output import MMPROJ, STEM, SUFFIX, split_name
from streamq.containers.gguf_values import Value, i32, string, u16, u32
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError
from streamq.recipes.presets import llama_cpp
from streamq.targets.gguf.conversion import ArrangedModel
from streamq.targets.gguf.description import card_keys, imatrix_keys
from streamq.targets.gguf.overrides import overriding_keys
from streamq.targets.shards import fill_shards
from streamq.targets.target import Decision, Files, Request, WeightFile

SETTINGS_KEY = "streamq.settings"
_ABOUT_OLD_FILES = ("split.", "quantize.")
_QUANTIZATION_VERSION = 2
_MOST_SPLITS = 2**16 - 1

_Listed = tuple[str, int, Shape]


def gguf_files(model: ArrangedModel, decisions: Sequence[Decision], request: Request) -> Files:
    """A tower's tensors come last, and go into a file of their own."""
    files = _language_files(model, [d for d in decisions if not d.tensor.in_tower], request)
    if not (seeing := [decision for decision in decisions if decision.tensor.in_tower]):
        return files
    listed = [(d.tensor.name, _type_id(d), d.tensor.shape) for d in seeing]
    metadata = {
        ARCHITECTURE: string("clip"),
        "general.type": string("mmproj"),
        **_described(model, [(name, shape) for name, _, shape in listed], request),
        "general.file_type": u32(_file_type(listed, replace(request, recipes=()))),
        "general.quantization_version": u32(_QUANTIZATION_VERSION),
        **model.tower_metadata,
    }
    header, placed, size = lay_out(metadata, listed)
    parts = [_parts(own, MMPROJ, info.offset) for own, info in zip(seeing, placed, strict=True)]
    return Files([*files.weights, WeightFile(MMPROJ, header, size)], files.parts + parts, {})


def _described(
    model: ArrangedModel, shapes: Sequence[tuple[str, Shape]], request: Request
) -> dict[str, Value]:
    return model.sampling | card_keys(request.card, shapes) if request.card else {}


def _parts(decision: Decision, file: str, offset: int) -> tuple[StoredTensor, ...]:
    [part] = decision.codec.parts(decision.dtype, decision.tensor.shape)
    return (StoredTensor(decision.tensor.name, part.dtype, part.shape, file, offset),)


def _language_files(model: ArrangedModel, decisions: Sequence[Decision], request: Request) -> Files:
    listed = [(d.tensor.name, _type_id(d), d.tensor.shape) for d in decisions]
    sizes = [tensor_bytes(type_id, shape) for _, type_id, shape in listed]
    splits = fill_shards(sizes, request.shard_size or sum(sizes))
    if len(splits) > _MOST_SPLITS:
        raise InputError(f"That makes over {_MOST_SPLITS:,} files. Give a larger --shard-size.")
    shapes = [(name, shape) for name, _, shape in listed]
    shapes += [(name, values.shape) for name, values in model.computed.items()]
    metadata = {}
    if described := _described(model, shapes, request):  # First, for readers that stop early.
        metadata = {ARCHITECTURE: model.metadata[ARCHITECTURE], "general.type": string("model")}
    metadata |= described
    metadata |= {k: v for k, v in model.metadata.items() if not k.startswith(_ABOUT_OLD_FILES)}
    if not model.as_build_9222:
        metadata |= model.metadata_since_9222
    metadata["general.file_type"] = u32(_file_type(listed, request))
    metadata["general.quantization_version"] = u32(_QUANTIZATION_VERSION)
    if request.imatrix_file:
        metadata |= imatrix_keys(request.imatrix_file)
    metadata |= overriding_keys(request.overrides, metadata)

    files = []
    parts: list[tuple[StoredTensor, ...]] = []
    for number, indices in enumerate(splits):
        own: dict[str, Value] = {} if number else dict(metadata)
        own[SETTINGS_KEY] = string(request.note)
        name = STEM + SUFFIX
        if len(splits) > 1:
            name = split_name(STEM, number + 1, len(splits))
            own["split.no"], own["split.count"] = u16(number), u16(len(splits))
            own["split.tensors.count"] = i32(len(listed) + len(model.computed))
        # Tensors that come from the config lie first, so they are part of the header to the engine.
        inline = {} if number else model.computed
        first = [(key, TYPE_IDS["F32"], values.shape) for key, values in inline.items()]
        header, placed, size = lay_out(own, [*first, *(listed[index] for index in indices)])
        for values in inline.values():
            header += values.astype("<f4").tobytes() + bytes(-4 * values.size % ALIGNMENT)
        files.append(WeightFile(name, header, size))
        for index, info in zip(indices, placed[len(first) :], strict=True):
            parts.append(_parts(decisions[index], name, info.offset))
    return Files(files, parts, {})


def _type_id(decision: Decision) -> int:
    if isinstance(decision.codec, GgmlCodec):
        return decision.codec.type_id
    return TYPE_IDS[decision.dtype]


def _file_type(listed: list[_Listed], request: Request) -> int:
    """The preset's, or else that of the preset whose type most weights have."""
    presets = [recipe.preset.name for recipe in request.recipes if recipe.preset]
    weights: Counter[str] = Counter()
    for _, type_id, shape in listed:
        weights[GGML_TYPES[type_id].name] += math.prod(shape)
    return llama_cpp.file_type(presets[-1] if presets else None, weights.most_common(1)[0][0])
