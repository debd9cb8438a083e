"""GGUF files that llama.cpp loads as they are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs import CODECS
from streamq.codecs.codec import Codec
from streamq.codecs.copy import COPY
from streamq.codecs.ggml import GGML_CODECS, GgmlCodec
from streamq.containers.dtypes import Floats
from streamq.families.recognition import recognize
from streamq.models.gguf_model import GgufModel, read_gguf_model
from streamq.models.weights import Model, Weight
from streamq.recipes.presets.llama_cpp import smaller_block_types
from streamq.targets.gguf.conversion import convert
from streamq.targets.gguf.splits import gguf_files
from streamq.targets.gguf.tokenizer.metadata import tokenizer_metadata
from streamq.targets.target import Decision, Files, Request, SourceOptions, Target, TargetTensor

# llama.cpp multiplies by these in F32, or reads them element by element.
_NEVER_QUANTIZED = re.compile(
    r"(?<!weight)$|_norm\.weight|ffn_gate_inp\.weight|altup|laurel|per_layer_model_proj"
    r"|^(position_embd|token_types)\.weight|ssm_conv1d|shortconv\.conv\.weight|attn_rel_b\.weight"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)"
)
_REFUSAL = "llama.cpp never quantizes it"


@dataclass(frozen=True)
class _Arranged(GgufModel):
    tensors: list[TargetTensor] = field(default_factory=list)
    computed: dict[str, Floats] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    embedded_files: set[str] = field(default_factory=set)


class GgufTarget(Target):
    name = "gguf"
    copies_side_files = False
    reads_gguf = True

    def read_model(self, checkpoint: Checkpoint, given: SourceOptions) -> Model:
        if checkpoint.gguf_metadata:
            model: Model = read_gguf_model(checkpoint)
            tensors = _as_they_are(model.weights)
            return _Arranged(**_fields_of(model), tensors=tensors)
        model = recognize(checkpoint, given.family)
        assert model.config
        converted = convert(model)
        embedded: set[str] = set()

        def read(name: str) -> bytes | None:
            embedded.add(name)
            return checkpoint.source.folder.read_whole(name)

        vocabulary, warnings = tokenizer_metadata(
            read,
            checkpoint.side_files,
            model.config.values,
            model.config.count("vocab_size"),
            given.pre_tokenizer,
            checkpoint.source.locate(),
            converted.tokenizer,
        )
        return _Arranged(
            **_fields_of(model),
            metadata=converted.metadata | vocabulary,
            tensors=converted.tensors,
            computed=converted.computed,
            warnings=[*converted.warnings, *warnings],
            embedded_files=embedded,
        )

    def arrange(self, model: Model) -> list[TargetTensor]:
        assert isinstance(model, _Arranged)
        return [
            replace(tensor, refusal=_REFUSAL) if _is_never_quantized(tensor) else tensor
            for tensor in model.tensors
        ]

    def holds(self, codec: Codec) -> bool:
        return codec == COPY or isinstance(codec, GgmlCodec)

    def own_codec(self, codec: Codec, tensor: TargetTensor) -> Codec:
        if codec == GGML_CODECS.get(tensor.dtype):
            return COPY
        return GGML_CODECS["MXFP4"] if codec == CODECS["mxfp4"] else codec

    def unquantizable_codec(self, tensor: TargetTensor, model: Model) -> Codec:
        if model.checkpoint.gguf_metadata:
            return tensor.source_codec or COPY
        return self.own_codec(GGML_CODECS["F32"], tensor)

    def fallbacks(self, codec: Codec) -> tuple[Codec, ...]:
        return smaller_block_types(codec)

    def files(self, model: Model, decisions: Sequence[Decision], request: Request) -> Files:
        assert isinstance(model, _Arranged)
        return gguf_files(model, model.computed, decisions, request)

    def embedded_files(self, model: Model) -> set[str]:
        assert isinstance(model, _Arranged)
        return model.embedded_files

    def warnings(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        assert isinstance(model, _Arranged)
        return model.warnings


def _fields_of(model: Model) -> dict[str, Any]:
    return {each.name: getattr(model, each.name) for each in fields(model)}


def _as_they_are(weights: list[Weight]) -> list[TargetTensor]:
    groups: dict[str, list[Weight]] = {}
    for weight in weights:
        groups.setdefault(weight.stored.name, []).append(weight)
    return [TargetTensor(name, own, own[0].expert is not None) for name, own in groups.items()]


def _is_never_quantized(tensor: TargetTensor) -> bool:
    is_vector = all(length == 1 for length in tensor.shape[:-1])
    return is_vector or bool(_NEVER_QUANTIZED.search(tensor.name))
