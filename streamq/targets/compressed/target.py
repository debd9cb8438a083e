"""What the two targets share: the source's names, the same tensors, and the same fused groups."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs.codec import Codec
from streamq.codecs.compressed import CompressedCodec
from streamq.errors import InputError
from streamq.families.leftovers import without_leftovers
from streamq.families.quirks import quirks
from streamq.families.recognition import refuse_single_shard, required_config, shortfalls
from streamq.models.roles import EXPERT, Role
from streamq.models.weights import Model, TargetTensor
from streamq.recipes.uniform import SPARED_ON_SERVERS
from streamq.targets.bf16 import as_named
from streamq.targets.compressed import vllm
from streamq.targets.compressed.constants import constants_of
from streamq.targets.compressed.module_patterns import Pattern, linear_layers
from streamq.targets.compressed.modules import BUILT_PLAIN, ExpertLoading, ModuleModel, read_modules
from streamq.targets.config_file import as_bfloat16, with_config, without_source_path
from streamq.targets.shards import shard
from streamq.targets.target import VLLM, Decision, Files, Request, SourceOptions, Target

TRANSFORMERS = "transformers 5.27"
_BEGUN_EARLIER = (
    "This job follows an earlier streamq, and vLLM can fail to load what that wrote for this "
    "model. To start again, add --runtime vllm and --restart."
)


class ModuleTarget(Target):
    copies_side_files = True
    runtimes = (VLLM, "transformers")
    spared = SPARED_ON_SERVERS

    @abstractmethod
    def expert_loading(self, checkpoint: Checkpoint, runtime: str | None) -> ExpertLoading: ...

    @abstractmethod
    def quantization_config(
        self, model: Model, decisions: Sequence[Decision], request: Request
    ) -> dict[str, Any]:
        """Of decisions that quantize something."""

    @abstractmethod
    def loading_faults(self, model: ModuleModel, decisions: Sequence[Decision]) -> Iterator[str]:
        """What transformers cannot load, or loads and then computes wrongly."""

    def read_model(self, checkpoint: Checkpoint, given: SourceOptions) -> Model:
        place = checkpoint.source.locate()
        if checkpoint.is_mlx:
            raise InputError(
                f"{place} is an MLX folder, whose names and layout transformers does not load. "
                "Start from the model that it was made from, or run `streamq dequantize` first."
            )
        checkpoint = without_leftovers(checkpoint, with_base_prefix=True)
        required_config(checkpoint)
        refuse_single_shard(checkpoint)
        return read_modules(checkpoint, self.expert_loading(checkpoint, given.runtime), given)

    def arrange(self, model: Model) -> list[TargetTensor]:
        assert isinstance(model, ModuleModel)
        return [
            as_named(tensor.weights[0], tensor.refusal)
            if tensor.refusal and tensor.name == tensor.weights[0].stored.name
            else tensor
            for tensor in model.tensors
        ]

    def fused_group(self, tensor: TargetTensor) -> str:
        parent, _, last = tensor.name.removesuffix(".weight").rpartition(".")
        return f"{parent}.{_fused_names().get(last, last)}"

    def codec_group(self, tensor: TargetTensor) -> str | None:
        match = EXPERT.fullmatch(tensor.name)
        return f"{match[1]}.*" if match else self.fused_group(tensor)

    def files(self, model: Model, decisions: Sequence[Decision], request: Request) -> Files:
        metadata = {"format": "pt", "streamq": request.note}
        constants = constants_of(model, request)
        files = shard(decisions, "{}_{}".format, request.shard_size, metadata, constants)
        config = without_source_path(required_config(model.checkpoint))
        # transformers casts scales to the config's dtype, which would round repacked F16 ones.
        keeps_scales = any(d.is_repack and compressed(d.codec).kind == "int" for d in decisions)
        is_decoded = not keeps_scales and any(weight.is_quantized for weight in model.weights)
        if is_decoded or any(map(_decodes_to_bf16, decisions)):
            config = as_bfloat16(config)
        if any(decision.codec.quantizes for decision in decisions):
            if isinstance(model, ModuleModel) and model.suits_vllm:
                config |= vllm.config_changes(model, decisions)
            config["quantization_config"] = self.quantization_config(model, decisions, request)
        return with_config(files, config)

    @abstractmethod
    def further_patterns(self, model: ModuleModel, decisions: Sequence[Decision]) -> list[Pattern]:
        """Those that vLLM needs, of decisions that quantize something."""

    def patterns_for_vllm(self, model: Model, decisions: Sequence[Decision]) -> list[Pattern]:
        assert isinstance(model, ModuleModel)
        return self.further_patterns(model, decisions) if model.suits_vllm else []

    def adapts_to_vllm(self, model: Model, decisions: Sequence[Decision]) -> bool:
        assert isinstance(model, ModuleModel)
        if not any(decision.codec.quantizes for decision in decisions):
            return bool(model.plain_layers)  # They may be all that was asked for.
        changes = vllm.config_changes(model, decisions)
        return bool(changes or self.further_patterns(model, decisions))

    def warnings(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        assert isinstance(model, ModuleModel)
        faults = vllm.loading_faults if model.runtime == VLLM else self.loading_faults
        return [*shortfalls(model.checkpoint), *faults(model, decisions)]

    def doubts(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        assert isinstance(model, ModuleModel)
        if model.runtime or not any(decision.codec.quantizes for decision in decisions):
            return []
        is_older = not model.suits_vllm and self.adapts_to_vllm(model, decisions)
        return [*vllm.loading_faults(model, decisions), *[_BEGUN_EARLIER] * is_older]

    def runtime_notes(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        assert isinstance(model, ModuleModel)
        if model.runtime not in (None, VLLM):
            return []
        found = list(vllm.parallelism_notes(decisions, is_asked_for=model.runtime == VLLM))
        if model.runtime == VLLM:
            found += [f"Outside vLLM: {fault}" for fault in self.loading_faults(model, decisions)]
        return found


@functools.cache
def _fused_names() -> dict[str, str]:
    groups = quirks().vllm.fused_layers
    return {name: f"{{{','.join(names)}}}" for names in groups for name in names}


def compressed(codec: Codec) -> CompressedCodec:
    assert isinstance(codec, CompressedCodec)
    return codec


def _decodes_to_bf16(decision: Decision) -> bool:
    """compressed-tensors does so whatever the model's dtype, and then cannot multiply."""
    codec = decision.codec
    return (
        isinstance(codec, CompressedCodec)
        and codec.rounding == "ct"
        and codec.kind in ("mx", "nvfp4")
    )


def of_renamed_layers(model_type: str, decisions: Sequence[Decision]) -> Iterator[str]:
    outside = (Role.ROUTER, Role.TOWER, Role.OUTER, Role.HEAD)
    named = (d for d in dense_layers(decisions) if d.tensor.refusal != BUILT_PLAIN)
    codecs = {d.codec for d in named if d.tensor.role not in outside}
    if model_type in quirks().transformers.renamed_layers and len(codecs) > 1:
        yield (
            f"{TRANSFORMERS} renames linear layers of {model_type}, so the config's names can miss "
            "them, and it then loads random weights. Give all but the experts one codec."
        )


def dense_layers(decisions: Sequence[Decision]) -> Iterator[Decision]:
    return (d for d in linear_layers(decisions).values() if d.tensor.weights[0].expert is None)
