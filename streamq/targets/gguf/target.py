"""GGUF files that llama.cpp loads as they are."""

from collections.abc import Sequence

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs import CODECS
from streamq.codecs.codec import Codec
from streamq.codecs.copy import COPY
from streamq.codecs.ggml import GGML_CODECS, GgmlCodec
from streamq.containers.gguf_values import Value, string, u32
from streamq.families.gguf_architecture import (
    Architecture,
    architecture_of,
    no_layout,
    refuse_other_family,
)
from streamq.families.leftovers import without_leftovers
from streamq.families.matching import UnknownWrapperError
from streamq.families.recognition import recognize, required_config
from streamq.families.towers import with_tower
from streamq.models.gguf_model import read_gguf_model
from streamq.models.weights import Model, TargetTensor
from streamq.recipes.presets.llama_cpp import smaller_block_types
from streamq.targets.gguf import embedder
from streamq.targets.gguf.conversion import (
    NEVER_QUANTIZED,
    ArrangedModel,
    convert,
    with_literal_keys,
)
from streamq.targets.gguf.description import sampling_keys
from streamq.targets.gguf.plain_tensors import is_never_quantized
from streamq.targets.gguf.splits import gguf_files
from streamq.targets.gguf.tokenizer.files import TokenizerFiles
from streamq.targets.gguf.tokenizer.metadata import tokenizer_metadata
from streamq.targets.gguf.tokenizer.special_tokens import SUPPRESSED
from streamq.targets.target import (
    SPARED_TOWER,
    Decision,
    Files,
    Request,
    SourceOptions,
    Target,
    group_weights,
    tower_tensors,
)

_PRE = "tokenizer.ggml.pre"


class GgufTarget(Target):
    name = "gguf"
    copies_side_files = False
    reads_gguf = keeps_towers = True
    spared = SPARED_TOWER

    def read_model(self, checkpoint: Checkpoint, given: SourceOptions) -> Model:
        if checkpoint.gguf_metadata:
            source = read_gguf_model(checkpoint)
            groups = group_weights(source, ((w.stored.name, w) for w in source.weights))
            tensors = [TargetTensor(n, own, own[0].expert is not None) for n, own in groups.items()]
            return ArrangedModel(**vars(source), tensors=tensors)
        known, tower = _recognize(checkpoint, given.family), None
        if given.keeps_tower:
            known, tower = with_tower(known, for_gguf=True)
        model = convert(known)
        assert model.config
        if tower:
            model.tensors.extend(tower_tensors(tower.gguf, NEVER_QUANTIZED))
            model.tower_metadata.update(tower.keys)
            model.embedded_files.update(tower.files)

        def read(name: str) -> bytes | None:
            model.embedded_files.add(name)
            return checkpoint.source.folder.read_whole(name)

        files = TokenizerFiles(read, checkpoint.side_files, checkpoint.source.locate())
        for key, value in embedder.pooling_keys(files).items():
            model.metadata_since_9222[f"{model.architecture}.{key}"] = value
        vocabulary, warnings = tokenizer_metadata(
            read,
            checkpoint.side_files,
            model.config.values,
            model.config.count("vocab_size"),
            given.pre_tokenizer,
            checkpoint.source.locate(),
            architecture_of(model).tokenizer,
        )
        if SUPPRESSED in vocabulary:
            model.metadata_since_9222[SUPPRESSED] = vocabulary.pop(SUPPRESSED)
        if given.pre_tokenizer is None and vocabulary[_PRE] == string("chatglm-bpe"):
            # Until glm4 began to ignore merges, the two names meant the same.
            model.metadata_since_9222[_PRE], vocabulary[_PRE] = vocabulary[_PRE], string("glm4")
        model.metadata.update(vocabulary | _named_tokens(vocabulary, architecture_of(model)))
        if given.has_card:
            sampling, unusable = sampling_keys(files.generation_config)
            model.sampling.update(sampling)
            warnings += [
                f"{files.locate('generation_config.json')} has a {key} that GGUF cannot hold, so "
                "it is left out. Mend it there to keep it."
                for key in unusable
            ]
        model.warnings.extend([*files.warnings, *warnings])
        return model

    def arrange(self, model: Model) -> list[TargetTensor]:
        assert isinstance(model, ArrangedModel)
        return [
            replace(t, refusal=NEVER_QUANTIZED)
            if not t.in_tower and is_never_quantized(t, model)
            else t
            for t in model.tensors
        ]

    def with_literal_config(self, model: Model) -> Model | None:
        assert isinstance(model, ArrangedModel)
        return with_literal_keys(model) if model.config else None

    def has_tower(self, model: Model) -> bool:
        return isinstance(model, ArrangedModel) and bool(model.tower_metadata)

    def holds(self, codec: Codec) -> bool:
        return codec == COPY or isinstance(codec, GgmlCodec)

    def own_codec(self, codec: Codec, tensor: TargetTensor) -> Codec:
        if codec == GGML_CODECS.get(tensor.dtype):
            return COPY
        return GGML_CODECS["MXFP4"] if codec == CODECS["mxfp4"] else codec

    def unquantizable_codec(self, tensor: TargetTensor, model: Model) -> Codec:
        if model.checkpoint.gguf_metadata or tensor.dtype == "I32":
            return tensor.source_codec or COPY
        return self.own_codec(GGML_CODECS["F32"], tensor)

    def fallbacks(self, codec: Codec) -> tuple[Codec, ...]:
        return smaller_block_types(codec)

    def files(self, model: Model, decisions: Sequence[Decision], request: Request) -> Files:
        assert isinstance(model, ArrangedModel)
        return gguf_files(model, decisions, request)

    def embedded_files(self, model: Model) -> set[str]:
        assert isinstance(model, ArrangedModel)
        return model.embedded_files

    def warnings(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        assert isinstance(model, ArrangedModel)
        return model.warnings


def _named_tokens(vocabulary: dict[str, Value], architecture: Architecture) -> dict[str, Value]:
    if not architecture.special_tokens:
        return {}
    tokens = vocabulary["tokenizer.ggml.tokens"].value
    assert isinstance(tokens, list)
    return {
        f"tokenizer.ggml.{role}_token_id": u32(tokens.index(text))
        for role, text in architecture.special_tokens.items()
        if text in tokens
    }


def _recognize(checkpoint: Checkpoint, family_text: str | None) -> Model:
    checkpoint = without_leftovers(checkpoint)
    config = required_config(checkpoint)
    if family_text is None:
        refuse_other_family(checkpoint)
    embedder.refuse_other_head(checkpoint)
    try:
        return recognize(embedder.without_need_of_head(checkpoint), family_text, "gguf")
    except UnknownWrapperError:
        raise no_layout(checkpoint, f"model_type {config['model_type']!r:.60}") from None
