"""The plan: every decision and offset, from headers alone."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs import CODECS
from streamq.codecs.packed import Packed
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError
from streamq.importance import coverage
from streamq.models.weights import Model, Weight
from streamq.planning import tuning
from streamq.planning.decisions import decide
from streamq.planning.fused_groups import settle_groups
from streamq.planning.identity import digest, identity_of
from streamq.planning.importance import Importance, is_searchable
from streamq.planning.layout import Layout, OutputTensor
from streamq.planning.memory import MemoryNeeds, memory_needs
from streamq.planning.methods import Method, choose_guidance, guidance_beside
from streamq.planning.order import Order
from streamq.planning.pieces import piece_shape_of
from streamq.planning.selection import Selection
from streamq.planning.settings import RTN, Settings
from streamq.planning.strict import refuse_surprises
from streamq.targets import EMITTERS, TARGETS
from streamq.targets.target import Decision, Files, Request, SourceOptions


@dataclass(frozen=True)
class Plan:
    settings: Settings
    model: Model
    decisions: list[Decision]  # One for each tensor of the layout.
    layout: Layout
    files: Files
    side_files: dict[str, int]  # Those to copy, with their sizes.
    departures: list[str]
    selection: Selection
    method: Method
    importance: Importance
    tuned: tuning.Tuned | None
    unmeasured: "Plan | None" = None  # The same plan before its global scales were known.

    @property
    def file_names(self) -> list[str]:
        """Of the files that hold no weights, in the order of publishing."""
        return [*self.side_files, *self.files.generated]

    @property
    def output_bytes(self) -> int:
        """Of every file but the manifest, whose length depends on what gets measured."""
        return (
            sum(file.size for file in self.files.weights)
            + sum(map(len, self.files.generated.values()))
            + sum(self.side_files.values())
        )

    def pieces_by_weight(self) -> Iterator[tuple[Decision, Weight, range]]:
        for index, decision in enumerate(self.decisions):
            numbers, weights = self.layout.numbers(index), decision.tensor.weights
            each = len(numbers) // len(weights)
            for place, weight in enumerate(weights):
                yield decision, weight, numbers[place * each : (place + 1) * each]

    @cached_property
    def tuned_layers(self) -> dict[int, list[tuning.TunedMatrix]]:
        return tuning.by_layer(self.tuned, self.pieces_by_weight()) if self.tuned else {}

    @cached_property
    def scale_groups(self) -> list[list[int]]:
        """The tensors that share a global scale."""
        groups: dict[str, list[int]] = {}
        for index, decision in enumerate(self.decisions):
            if decision.codec.has_global_scale:
                name = TARGETS[self.settings.to].fused_group(decision.tensor)
                groups.setdefault(name, []).append(index)
        return list(groups.values())

    def global_scales_from(self, peaks: Mapping[int, float]) -> dict[str, float]:
        return {
            decision.tensor.name: decision.codec.global_scale(peak, self.decisions[group[0]].dtype)
            for group in self.scale_groups
            for peak in [max(peaks[index] for index in group)]
            for decision in map(self.decisions.__getitem__, group)
        }

    def with_global_scales(self, scales: Mapping[str, float]) -> "Plan":
        request = dataclasses.replace(_request(self.settings, self.tuned), global_scales=scales)
        files = _files(self.settings, self.model, self.decisions, request)
        tensors = [replace(t, global_scale=scales.get(t.name)) for t in self.layout.tensors]
        return dataclasses.replace(
            self, files=files, layout=Layout(tensors), unmeasured=self.unmeasured or self
        )

    def memory_needs(self, remote: bool) -> MemoryNeeds:
        headers = (len(file.header) for file in self.files.weights)
        largest = max(
            [*headers, *self.side_files.values(), *map(len, self.files.generated.values())]
        )
        tensors = len(self.model.checkpoint.tensors)
        needs = memory_needs(self.layout, tensors, largest, remote, self.model.weights)
        needs = self.with_search_memory(needs)
        parsed = TARGETS[self.settings.to].embedded_files(self.model)
        return needs.after_parsing(sum(self.model.checkpoint.side_files[n].size for n in parsed))

    def with_search_memory(self, needs: MemoryNeeds) -> MemoryNeeds:
        estimated = self.importance.estimated_from
        # A ggml type's search takes the place of its plain kernel. Others serve every width.
        kernels = len({type(CODECS[n]) for n in self.searches if isinstance(CODECS[n], Packed)})
        return needs.with_search(kernels, coverage.driver_bytes(estimated) if estimated else 0)

    @cached_property
    def searches(self) -> dict[str, int]:
        """The codecs that search, with the version of each search."""
        if self.settings.method == RTN:
            return {}
        codecs = {d.codec for d in self.decisions if is_searchable(d)}
        return dict(sorted((codec.name, codec.search_version) for codec in codecs))

    @cached_property
    def identity(self) -> dict[str, str]:
        return self.unmeasured.identity if self.unmeasured else identity_of(self)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.identity)


def read_model(checkpoint: Checkpoint, settings: Settings) -> Model:
    target = TARGETS[settings.to]
    if checkpoint.gguf_metadata and not target.reads_gguf:
        raise InputError(
            f"{checkpoint.source.locate()} is GGUF, from which streamq writes only GGUF. Use --to "
            "gguf, or start from the model's safetensors."
        )
    model = target.read_model(checkpoint, SourceOptions(settings.family, settings.pre_tokenizer))
    if settings.pre_tokenizer is not None and model.config is None:
        raise InputError("A GGUF source keeps its own tokenizer. Leave out --pre-tokenizer.")
    if settings.family is not None and model.config is None:
        raise InputError("This job keeps the source's own names. Leave out --family.")
    return model


def make_plan(checkpoint: Checkpoint, order: Order, strict: bool = False) -> Plan:
    """With no imatrix where the settings have one, the plan is only good for comparing."""
    settings = order.settings
    target, model = TARGETS[settings.to], read_model(checkpoint, settings)
    if not any(weight.is_quantized for weight in model.weights):
        settings = replace(settings, repack=False)  # So that it equals the same job with --bits.
    tensors = target.arrange(model)
    selection = Selection(settings, model, tensors)
    decisions = [
        decide(t, c, target, model) for t, c in zip(tensors, selection.choices, strict=True)
    ]
    decisions = settle_groups(decisions, selection.choices, target)
    tuned = (
        tuning.choose_tuned(settings, order.tokens, model, decisions) if settings.tuning else None
    )
    if tuned:
        method, importance = guidance_beside(tuned, order, model, decisions)
    else:
        method, importance = choose_guidance(order, model, decisions)
    importance = dataclasses.replace(importance, warnings=(*order.warnings, *importance.warnings))
    settings = replace(settings, method=method.name)
    files = _files(settings, model, decisions, _request(settings, tuned))
    layout = Layout(list(map(_output_tensor, decisions, files.parts)))
    copied = checkpoint.side_files if target.copies_side_files else {}
    side_files = {name: entry.size for name, entry in copied.items()}
    departures = target.warnings(model, decisions)
    plan = Plan(
        settings,
        model,
        decisions,
        layout,
        files,
        side_files,
        departures,
        selection,
        method,
        importance,
        tuned,
    )
    if strict:
        refuse_surprises(plan)
    return plan


def _request(settings: Settings, tuned: tuning.Tuned | None) -> Request:
    return dataclasses.replace(settings.request(), tuned=tuned.tensors if tuned else frozenset())


def _files(settings: Settings, model: Model, decisions: list[Decision], request: Request) -> Files:
    files = TARGETS[settings.to].files(model, decisions, request)
    for name in settings.emit:
        files = EMITTERS[name](files, decisions, request)
    return files


def _output_tensor(decision: Decision, parts: tuple[StoredTensor, ...]) -> OutputTensor:
    tensor, codec = decision.tensor, decision.codec
    piece_shape = piece_shape_of(tensor, codec)
    return OutputTensor(tensor.name, codec.name, decision.dtype, tensor.shape, piece_shape, parts)
