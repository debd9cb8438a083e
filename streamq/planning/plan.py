"""The plan: every decision and offset, from headers alone."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from streamq.checkpoints.packings.packing import PackedTensor
from streamq.checkpoints.side_files import CONFIG
from streamq.codecs.affine import Centered
from streamq.containers.checksums import checksum, combined_checksum
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError, bulleted
from streamq.models.weights import Model, Weight
from streamq.planning.decisions import Outline
from streamq.planning.doubts import missing_modules
from streamq.planning.layout import Layout, OutputTensor
from streamq.planning.memory import MemoryNeeds, memory_needs
from streamq.planning.pieces import piece_shape_of
from streamq.planning.rounding import Rounding
from streamq.planning.selection import Selection
from streamq.planning.settings import Settings
from streamq.planning.unmatched import describe
from streamq.results import NearbySize
from streamq.targets import EMITTERS, TARGETS
from streamq.targets.target import ActivationScales, Decision, Files

MOVES_INTEGERS = "the repacking of integers"  # A key of the identity.


@dataclass(frozen=True)
class Plan:
    model: Model
    decisions: Sequence[Decision]  # One for each tensor of the layout.
    layout: Layout
    files: Files
    side_files: dict[str, int]  # Those to copy, with their sizes.
    runtime_warnings: list[str]
    selection: Selection
    rounding: Rounding
    unmeasured: "Plan | None" = None  # The same plan before any of its scales were known.

    @property
    def settings(self) -> Settings:
        return self.rounding.settings

    @property
    def outline(self) -> Outline:
        return Outline(self.settings, self.model, self.selection, self.decisions)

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
    def scale_groups(self) -> list[list[int]]:
        """The tensors that share a global scale."""
        groups: dict[str, list[int]] = {}
        for index, decision in enumerate(self.decisions):
            if decision.codec.has_global_scale:
                name = TARGETS[self.settings.to].fused_group(decision.tensor)
                groups.setdefault(name, []).append(index)
        return list(groups.values())

    def global_scales_from(
        self, groups: Sequence[Sequence[int]], peaks: Mapping[int, float]
    ) -> dict[str, float]:
        return {
            decision.tensor.name: decision.codec.global_scale(peak, self.decisions[group[0]].dtype)
            for group in groups
            for peak in [max(peaks[index] for index in group)]
            for decision in map(self.decisions.__getitem__, group)
        }

    def with_global_scales(self, scales: Mapping[str, float]) -> "Plan":
        return self._with_scales_of(
            [replace(t, global_scale=scales.get(t.name)) for t in self.layout.tensors]
        )

    @property
    def needs_activations(self) -> bool:
        """Whether the output has scales that only a forward pass can give."""
        return bool(self.settings.kv_cache) or any(d.codec.has_input_scale for d in self.decisions)

    @property
    def lacks_activations(self) -> bool:
        """Whether it has yet to get them, from such a pass or from a manifest."""
        has_them = any(t.input_scale or t.cache_scales for t in self.layout.tensors)
        return self.needs_activations and not has_them

    def activation_scales_from(self, found: Mapping[str, float]) -> ActivationScales:
        target, request = TARGETS[self.settings.to], self.settings.request()
        return target.activation_scales(self.model, self.decisions, request, found)

    def with_activation_scales(self, scales: ActivationScales) -> "Plan":
        inputs, caches = scales.inputs, scales.caches
        return self._with_scales_of(
            [
                replace(t, input_scale=inputs.get(t.name), cache_scales=caches.get(t.name))
                for t in self.layout.tensors
            ]
        )

    def _with_scales_of(self, tensors: Sequence[OutputTensor]) -> "Plan":
        files = _files(self.model, self.decisions, self.rounding, tensors)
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
        needs = needs.with_rounding(self.rounding)
        parsed = TARGETS[self.settings.to].embedded_files(self.model)
        return needs.after_parsing(sum(self.model.checkpoint.side_files[n].size for n in parsed))

    @property
    def is_respelled(self) -> bool:
        return TARGETS[self.settings.to].with_literal_config(self.model) is not None

    @cached_property
    def identity(self) -> dict[str, str]:
        return self.unmeasured.identity if self.unmeasured else _identity(_as_spelled(self))

    @cached_property
    def fingerprint(self) -> str:
        return _digest(self.identity)


class FittedPlan(NamedTuple):
    """With what a budget has to add."""

    plan: Plan
    notes: Sequence[str] = ()
    program: int = 0  # The memory that the process keeps from measuring.
    nearby_sizes: Sequence[NearbySize] = ()


def make_plan(outline: Outline, rounding: Rounding, strict: bool = False) -> Plan:
    settings, model, selection, decisions = outline
    target, files = TARGETS[settings.to], _files(model, decisions, rounding)
    layout = Layout(list(map(_output_tensor, decisions, files.parts)))
    copied = model.checkpoint.side_files if target.copies_side_files else {}
    side_files = {name: entry.size for name, entry in copied.items()}
    runtime_warnings = [*target.warnings(model, decisions), *missing_modules(outline)]
    plan = Plan(model, decisions, layout, files, side_files, runtime_warnings, selection, rounding)
    if strict:
        _refuse_surprises(plan)
    return plan


def _files(
    model: Model,
    decisions: Sequence[Decision],
    rounding: Rounding,
    measured: Sequence[OutputTensor] = (),
) -> Files:
    settings = rounding.settings
    request = dataclasses.replace(
        settings.request(),
        global_scales=global_scales_of(measured),
        activation_scales=activation_scales_of(measured),
        tuned=rounding.tuned,
    )
    files = TARGETS[settings.to].files(model, decisions, request)
    for name in settings.emit:
        files = EMITTERS[name](files, decisions, request)
    return files


def global_scales_of(tensors: Sequence[OutputTensor]) -> dict[str, float]:
    return {t.name: t.global_scale for t in tensors if t.global_scale is not None}


def activation_scales_of(tensors: Sequence[OutputTensor]) -> ActivationScales:
    return ActivationScales(
        {t.name: t.input_scale for t in tensors if t.input_scale is not None},
        {t.name: t.cache_scales for t in tensors if t.cache_scales is not None},
    )


def _output_tensor(decision: Decision, parts: tuple[StoredTensor, ...]) -> OutputTensor:
    tensor, codec = decision.tensor, decision.codec
    piece_shape = piece_shape_of(tensor, codec)
    return OutputTensor(tensor.name, codec.name, decision.dtype, tensor.shape, piece_shape, parts)


def _refuse_surprises(plan: Plan) -> None:
    fallbacks = [f"{d.tensor.name}: {d.reason}" for d in plan.decisions if d.is_fallback]
    unmatched = [f"no tensor matches {describe(rule)}" for rule in plan.selection.unmatched]
    if surprises := [
        *plan.model.notes,
        *plan.runtime_warnings,
        *unmatched,
        *plan.selection.overruled,
        *fallbacks,
    ]:
        raise InputError(
            f"--strict refuses the plan for {plan.model.checkpoint.source.locate()}:"
            f"{bulleted(surprises)}Change the recipe or the options, or leave out --strict."
        )


def _as_spelled(plan: Plan) -> Plan:
    """Configs and headers are written last, so a job goes on under a truer spelling of them."""
    if (model := TARGETS[plan.settings.to].with_literal_config(plan.model)) is None:
        return plan
    files = _files(model, plan.decisions, plan.rounding)
    return (
        dataclasses.replace(plan, model=model, files=files)
        if files.parts == plan.files.parts
        else plan
    )


def _identity(plan: Plan) -> dict[str, str]:
    """What the fingerprint covers, in parts, so that a refusal can name what changed."""
    checkpoint = plan.model.checkpoint
    tensors = [(name, t.dtype, t.shape) for name, t in sorted(checkpoint.tensors.items())]
    codecs = sorted({(d.codec.name, d.codec.version) for d in plan.decisions})
    config = plan.model.config.stated if plan.model.config else {}
    packings = sorted(
        (name, repr(t.packing), [part.dtype for part in t.parts])
        for name, t in checkpoint.tensors.items()
        if isinstance(t, PackedTensor)
    )
    moves_integers = any(
        isinstance(own := d.tensor.source_codec, Centered) and d.is_repack and d.codec != own
        for d in plan.decisions
    )
    return {
        **plan.settings.as_options(),
        **({"the way the source is quantized": _digest(packings)} if packings else {}),
        **({MOVES_INTEGERS: "1"} if moves_integers else {}),
        "the source's tensor names, dtypes or shapes": _digest(tensors),
        f"the source's {CONFIG}": checksum(
            json.dumps({**config, "_name_or_path": None}, sort_keys=True).encode()
        ),
        "the source's side files": _digest(sorted(plan.side_files.items())),
        **{f"the version of codec {name}": str(version) for name, version in codecs},
        **{f"the version of {name}": str(v) for name, v in plan.rounding.versions.items()},
        "the output's layout": combined_checksum(
            [_digest(plan.layout.tensors), *map(checksum, plan.files.generated.values())]
        ),
        **_headers_identity(plan),
    }


def _headers_identity(plan: Plan) -> dict[str, str]:
    """Where there is no config, the headers hold what it and the side files would."""
    if plan.file_names:
        return {}
    headers = combined_checksum(checksum(file.header) for file in plan.files.weights)
    return {"the output's metadata or tokenizer": headers}


def _digest(value: object) -> str:
    return checksum(msgspec.json.encode(value))
