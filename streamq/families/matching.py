"""Matches a checkpoint's tensors to its family, and holds them against its config."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from typing import Literal, NamedTuple

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.name_search import NameSearch
from streamq.checkpoints.packings.derived import Unpadded
from streamq.checkpoints.side_files import CONFIG
from streamq.containers.dtypes import QUANTIZABLE, Shape
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError, bulleted
from streamq.families.quirks import has_unshifted_norms
from streamq.models.config import text_model
from streamq.models.family import Family, ModelConfig, WeightSpec
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight

_NUMBER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,8})(?=\.)")
_PLACEHOLDER = re.compile(r"\{\w+\}")
_MOST_PROBLEMS = 20
_NOT_IN_CONFIG = "is present, but the config has no such weight"


class Spelling(Enum):
    """The kind of name that a tensor has, which says how it holds its weights."""

    OWN = auto()
    FUSED = auto()
    FUSED_TRANSPOSED = auto()
    MLX = auto()  # As mlx-lm's model holds it: stacked, with every transform applied.


class Placement(NamedTuple):
    """Where a weight lies in the tensor that a name matched."""

    shape: Shape
    stored_shape: Shape
    start: int = 0
    strides: Shape | None = None
    expert_stride: int | None = None  # Where the tensor holds every expert.


class _Form(NamedTuple):
    """How the tensor of some name holds a weight."""

    spelling: Spelling
    half: Literal[0, 1] | None


class NoFamilyError(InputError):
    """The target needs a family that streamq does not have."""


class UnknownWrapperError(InputError):
    """The text model is of a known family, but the model around it is not."""


def match_family(
    checkpoint: Checkpoint, config: ModelConfig, keep_prediction_layers: bool = False
) -> Model:
    source = checkpoint.source
    matcher = _Matcher(config, checkpoint, keep_prediction_layers)
    for stored in checkpoint.tensors.values():
        matcher.take(stored)
    problems = matcher.problems or list(itertools.islice(matcher.absent(), _MOST_PROBLEMS))
    outer = (checkpoint.config or {}).get("model_type")
    known = text_model(checkpoint.config or {}).get("model_type"), *config.family.model_types
    known += config.family.wrappers
    is_wrapped = outer not in (None, config.family.name, *known)
    if matcher.strangers and len(matcher.strangers) == len(problems) and is_wrapped:
        raise UnknownWrapperError(
            f"{source.folder.locate(CONFIG)}: streamq does not know how model_type {outer!r:.60} "
            f"holds its {config.family.name} model, and has no place for tensors such as "
            f"{matcher.strangers[0]}. Describe it with --family, or use `--to safetensors`."
        )
    if problems:
        raise InputError(
            f"{source.locate()} does not match its {CONFIG}, as a {matcher.config.family.name} "
            f"model:{bulleted(problems, _MOST_PROBLEMS)}{_cure(checkpoint)}"
        )
    return Model(checkpoint, matcher.weights(), matcher.dropped, matcher.config)


def _cure(checkpoint: Checkpoint) -> str:
    if checkpoint.jang_config is None:
        return "Check that the config and all the weight files come from the same model."
    return (
        "For some families, JANG's own converter writes names and layouts that are neither "
        "transformers' nor mlx-lm's, and streamq does not read those. Start from the checkpoint "
        "that this folder was made from."
    )


class _Matcher:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, keep_prediction: bool) -> None:
        self.config, self.family = config, config.family
        self.layers, self.experts = config.layers, config.experts
        self.is_shifted = checkpoint.is_mlx and not has_unshifted_norms(checkpoint)
        prefix = self.family.prediction_prefix or f"{self.family.layer_prefix}{self.layers}."
        names = map(self.family.renamed, checkpoint.tensors)
        kept = keep_prediction and any(name.startswith(prefix) for name in names)
        self.prediction_layers = self.family.logic.prediction_layers(config) if kept else 0
        self.by_name: dict[str, list[tuple[WeightSpec, _Form]]] = defaultdict(list)
        for spec in config.specs.values():
            for name, form in stored_forms(self.family, spec, checkpoint.is_mlx).items():
                self.by_name[_PLACEHOLDER.sub("#", name)].append((spec, form))
        self.placements: dict[tuple[int, _Form, int | None], Placement] = {}
        # By the spec's identity, the layer and the expert.
        self.found: dict[tuple[int, int | None, int | None], Weight] = {}
        self.dropped: dict[str, str] = {}
        self.problems: list[str] = []
        self.strangers: list[str] = []  # The tensors whose problem is an unknown name.
        self.search = NameSearch()
        self.tied_head: StoredTensor | None = None

    def take(self, stored: StoredTensor) -> None:
        name = self._usual_name(stored.name)
        numbers = [int(number) for number in _NUMBER.findall(name)]
        layer, expert = [*numbers, None, None][:2]
        candidates = [] if "#" in name else self.by_name.get(_NUMBER.sub("#", name), [])
        wanted = self.layers + self.prediction_layers
        if name.startswith(self.family.layer_prefix) and layer is not None and layer >= wanted:
            self._take_extra_layer(stored, layer)
        elif not candidates:
            self._take_unknown(stored, name, "is not a tensor of this family")
        elif present := [each for each in candidates if self.config.has_weight(each[0], layer)]:
            for spec, form in present:
                self._take_known(stored, spec, form, layer, expert)
        elif candidates[0][0].role is Role.HEAD and layer is None:
            self.tied_head = stored
            self.dropped[stored.name] = "tied to the embedding, which it equals"
        else:
            self._take_unknown(stored, name, _NOT_IN_CONFIG)

    def _usual_name(self, name: str) -> str:
        name = self.family.renamed(name)
        prefix = self.family.prediction_prefix
        if self.prediction_layers and prefix and name.startswith(prefix):
            number, _, rest = name.removeprefix(prefix).partition(".")
            if number.isdecimal() and len(number) < 9:
                return f"{self.family.layer_prefix}{self.layers + int(number)}.{rest}"
        return name

    def _take_extra_layer(self, stored: StoredTensor, layer: int) -> None:
        predictors = self.config.values.get("num_nextn_predict_layers")
        if isinstance(predictors, int) and layer < self.layers + predictors:
            self.dropped[stored.name] = "a multi-token prediction layer, which is not loaded"
        else:
            self.problems.append(f"{stored.name} is beyond num_hidden_layers ({self.layers})")

    def _take_unknown(self, stored: StoredTensor, name: str, problem: str) -> None:
        if (reason := self.family.why_dropped(name, self.search)) is None:
            self.problems.append(f"{stored.name} {problem}")
            self.strangers += [stored.name] * (problem != _NOT_IN_CONFIG)
        else:
            self.dropped[stored.name] = reason

    def _take_known(
        self,
        stored: StoredTensor,
        spec: WeightSpec,
        form: _Form,
        layer: int | None,
        expert: int | None,
    ) -> None:
        placement = self._placement(spec, form, layer)
        if spec.either_way and form.spelling is Spelling.FUSED_TRANSPOSED:
            other = self._placement(spec, form._replace(spelling=Spelling.FUSED), layer)
            placement = (
                other if placement.stored_shape != stored.shape == other.stored_shape else placement
            )
        shape, expected, start, strides, expert_stride = placement
        add = 0.0 if self.is_shifted else spec.add
        if spec.padded and _is_padded(stored, expected):
            stored = Unpadded().of(expected, stored)
        if stored.shape != expected:
            self.problems.append(f"{stored.name} is {list(stored.shape)}, not {list(expected)}")
        elif stored.dtype not in QUANTIZABLE and spec.role is not Role.PARAMETER:
            self.problems.append(f"{stored.name} is {stored.dtype}, not BF16, F16 or F32")
        elif expert is not None and expert >= self.experts:
            self.problems.append(f"{stored.name} {_NOT_IN_CONFIG}")
        elif expert_stride is None:
            self._add(Weight(spec, stored, shape, start, layer, expert, None, strides, add))
        else:
            for number in range(self.experts):
                own_start = start + number * expert_stride
                self._add(Weight(spec, stored, shape, own_start, layer, number, None, strides, add))

    def _placement(self, spec: WeightSpec, form: _Form, layer: int | None) -> Placement:
        if (key := (id(spec), form, layer)) not in self.placements:
            as_held = replace(spec, half=form.half)
            self.placements[key] = place(self.config, as_held, form.spelling, layer)
        return self.placements[key]

    def _add(self, weight: Weight) -> None:
        earlier = self.found.setdefault((id(weight.spec), weight.layer, weight.expert), weight)
        if earlier is not weight:
            self.problems.append(f"{weight.stored.name} repeats {earlier.stored.name}")

    def absent(self) -> Iterator[str]:
        for spec, layer, expert in self.config.expected_weights(self.prediction_layers):
            if (id(spec), layer, expert) in self.found or spec.optional:
                continue
            if spec.names or not expert:
                name = self.config.name_of((spec.names + spec.fused)[0], layer, expert)
                cause = f", and {spec.unless} is false" if spec.unless else ""
                yield f"{name} is missing{cause}"

    def weights(self) -> list[Weight]:
        """In the model's own order, so that the output does not depend on the source's shards."""
        expected = self.config.expected_weights(self.prediction_layers)
        found = (self.found.get((id(spec), layer, expert)) for spec, layer, expert in expected)
        weights = [weight for weight in found if weight]
        embeddings = (weight for weight in weights if weight.spec.role is Role.EMBEDDING)
        if embedding := next(embeddings, None):
            embedding.twin = self.tied_head
        return weights


def _is_padded(stored: StoredTensor, shape: Shape) -> bool:
    is_longer = len(stored.shape) == len(shape) == 1 and stored.shape > shape
    return is_longer and stored.dtype in QUANTIZABLE


def stored_forms(family: Family, spec: WeightSpec, is_mlx: bool) -> dict[str, _Form]:
    if is_mlx:
        names = (spec.mlx_name, spec.jang or spec.mlx_name)
        form = _Form(Spelling.MLX, spec.half)
        return {family.renamed(family.mlx.prefix + name): form for name in names}
    return (
        dict.fromkeys(spec.names, _Form(Spelling.OWN, spec.half))
        | dict.fromkeys(spec.fused, _Form(Spelling.FUSED, spec.half))
        | dict.fromkeys(spec.transposed, _Form(Spelling.FUSED_TRANSPOSED, spec.half))
        | {name: _Form(Spelling.FUSED, half) for name, half in spec.half_of.items()}
    )


def place(
    config: ModelConfig, spec: WeightSpec, spelling: Spelling, layer: int | None
) -> Placement:
    shape = config.shape_of(spec, layer)
    size = math.prod(shape)
    if spelling is Spelling.MLX and spec.per_expert:
        return Placement(shape, (config.experts, *shape), expert_stride=size)
    if spelling is Spelling.OWN and spec.view:
        return Placement(shape, *config.family.logic.view(spec.view, config.at(layer)))
    if spelling in (Spelling.OWN, Spelling.MLX):
        return Placement(shape, shape)

    halves, half = (1, 0) if spec.half is None else (2, spec.half)
    rows, *rest = shape
    first_row, row_step = (half, 2) if spec.interleaved else (half * rows, 1)
    if spelling is Spelling.FUSED_TRANSPOSED:
        stored = (config.experts, *rest, halves * rows)
        return Placement(shape, stored, first_row, (row_step, halves * rows), halves * size)
    row_size = math.prod(rest)
    strides = (row_step * row_size, *[1] * len(rest)) if spec.interleaved else None
    stored = (config.experts, halves * rows, *rest)
    return Placement(shape, stored, first_row * row_size, strides, halves * size)
