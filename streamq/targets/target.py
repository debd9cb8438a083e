"""What a runtime wants: names, stacking, files and a config."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Annotated

import msgspec

from streamq import defaults
from streamq.checkpoints.card import Card
from streamq.checkpoints.checkpoint import Checkpoint
from streamq.codecs import CODECS
from streamq.codecs.codec import Codec
from streamq.codecs.copy import COPY
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError
from streamq.models.roles import Role
from streamq.models.weights import Model, TargetTensor, Weight
from streamq.recipes.codec_names import codec_of
from streamq.recipes.recipe import Recipe

VLLM = "vllm"
SPARED_TOWER = MappingProxyType({Role.TOWER: "a vision tower stays unquantized"})


def tower_tensors(named: Mapping[str, list[Weight]], refusal: str) -> list[TargetTensor]:
    """`refusal` is for all but its linear layers."""
    return [
        TargetTensor(
            name, own, refusal=None if own[0].spec.role is Role.TOWER else refusal, in_tower=True
        )
        for name, own in named.items()
    ]


def group_weights(model: Model, named: Iterable[tuple[str, Weight]]) -> dict[str, list[Weight]]:
    """By the name of the tensor that is to hold them, which has one dtype."""
    groups: dict[str, list[Weight]] = {}
    for name, weight in named:
        groups.setdefault(name, []).append(weight)
    for name, weights in groups.items():
        usual = weights[0].stored.dtype
        if odd := next((w.stored for w in weights if w.stored.dtype != usual), None):
            raise InputError(
                f"{model.checkpoint.source.folder.locate(odd.file)}: {odd.name} is {odd.dtype}, "
                f"but is stacked in {name} with experts that are {usual}. Save the model in one "
                "dtype."
            )
    return groups


class Decision(msgspec.Struct, frozen=True, gc=False):
    tensor: TargetTensor
    codec: Codec
    reason: str
    is_fallback: bool = False  # The recipe asked for something else.

    @property
    def is_repack(self) -> bool:
        own = self.tensor.source_codec
        return own is not None and self.codec.keeps_codes_of(own)

    @property
    def dtype(self) -> str:
        """Repacked scales keep their own dtype."""
        return self.tensor.weights[0].repacked_dtype if self.is_repack else self.tensor.dtype


class WeightFile(msgspec.Struct, frozen=True):
    name: str
    header: bytes
    size: int


@dataclass(frozen=True)
class Files:
    weights: list[WeightFile]
    parts: list[tuple[StoredTensor, ...]]  # For each decision, where its codec's parts go.
    generated: dict[str, bytes]  # In the order of publishing: what a loader opens first is last.

    def with_extra(self, name: str, data: bytes) -> "Files":
        return replace(self, generated={name: data, **self.generated})


@dataclass(frozen=True)
class SourceOptions:
    """What a user may say about a source that it does not say itself."""

    family: str | None  # The text of a family file.
    pre_tokenizer: str | None
    runtime: str | None = None
    keeps_tower: bool = False
    suits_vllm: bool = False  # Whether the output is to be adapted to it.
    quantizes_cache: bool = False
    has_card: bool = False  # Whether the output describes the model.


@dataclass(frozen=True)
class ActivationScales:
    """By tensor. Those of a cache's keys and values go by the tensor that makes the keys."""

    inputs: Mapping[str, float] = field(default_factory=dict)
    caches: Mapping[str, tuple[float, float]] = field(default_factory=dict)


MOST_COUNTED = 2**32 - 1
_Count = Annotated[int, msgspec.Meta(ge=0, le=MOST_COUNTED)]


class ImatrixFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a header says of the importance matrix. Its names are base names."""

    name: str
    entries: _Count
    chunks: _Count = 0
    datasets: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """The settings that show in a target's files."""

    shard_size: int
    note: str  # It goes into each weight file's metadata, under the key `streamq`.
    method: str
    recipes: tuple[Recipe, ...]
    # By tensor. They are empty until measured, and may then change bytes, but no size or offset.
    global_scales: Mapping[str, float] = field(default_factory=dict)
    iters: int = 0  # Of tuning.
    quantized_inputs: bool = False
    tuned: frozenset[str] = frozenset()
    runtime: str | None = None
    kv_cache: str | None = None
    activation_scales: ActivationScales = ActivationScales()  # As `global_scales`.
    card: Card | None = None
    imatrix_file: ImatrixFile | None = None
    overrides: tuple[str, ...] = ()


class Target(ABC):
    name: str
    copies_side_files: bool
    reads_gguf = False
    quantizes = True
    keeps_towers = False  # Those that it knows. Other targets keep every tensor, or no tower.
    tested_as: tuple[str, ...] = ()  # Lists in tested.toml, if it takes any model by its own names.
    runtimes: tuple[str, ...] = ()  # Those that --runtime chooses among.
    default_sizes = (defaults.BITS, defaults.GROUP_SIZE)  # Of --bits and --group-size.
    spared: Mapping[Role, str] = MappingProxyType({})  # What else a default skips, and why.

    @abstractmethod
    def read_model(self, checkpoint: Checkpoint, given: SourceOptions) -> Model: ...

    @abstractmethod
    def arrange(self, model: Model) -> list[TargetTensor]: ...

    @abstractmethod
    def files(self, model: Model, decisions: Sequence[Decision], request: Request) -> Files: ...

    def with_literal_config(self, model: Model) -> Model | None:
        """The model under `ModelConfig.literal`, if that would give other files."""
        return None

    def holds(self, codec: Codec) -> bool:
        return not codec.has_input_scale

    def plain_codec(self, bits: int, group_size: int) -> Codec:
        """What --bits and --group-size mean."""
        return CODECS[codec_of("affine", bits, group_size)]

    def kept_codec(self, codec: Codec) -> Codec:
        """What to ask for where the source has this codec, and nothing else is asked."""
        return codec

    def own_codec(self, codec: Codec, tensor: TargetTensor) -> Codec:
        """The target's form of a codec that a recipe or a source has."""
        return codec

    def unquantizable_codec(self, tensor: TargetTensor, model: Model) -> Codec:
        return COPY

    def fallbacks(self, codec: Codec) -> tuple[Codec, ...]:
        """What to try, in order, for rows that the codec's blocks do not divide."""
        return codec.smaller_blocks()

    def fused_group(self, tensor: TargetTensor) -> str:
        """A name that the tensors share which the runtime joins, and gives one global scale."""
        return tensor.name

    def codec_group(self, tensor: TargetTensor) -> str | None:
        """A name that the tensors share which the runtime needs in one codec."""
        return None

    def with_measurable_inputs(self, model: Model, decisions: list[Decision]) -> list[Decision]:
        """With a fallback for each codec whose input scale no forward pass would give."""
        return decisions

    def activation_scales(
        self,
        model: Model,
        decisions: Sequence[Decision],
        request: Request,
        found: Mapping[str, float],
    ) -> ActivationScales:
        """From the peaks that a forward pass found."""
        return ActivationScales()

    def embedded_files(self, model: Model) -> set[str]:
        """Side files that are not copied, because what they hold is in the weight files."""
        return set()

    def has_tower(self, model: Model) -> bool:
        return False

    def adapts_to_vllm(self, model: Model, decisions: Sequence[Decision]) -> bool:
        """Whether `suits_vllm` makes a difference to this output."""
        return False

    def warnings(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        """Ways in which the runtime would fail, or compute something other than the source."""
        return []

    def doubts(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        """Warnings about a runtime that nobody asked for. --strict does not mind them."""
        return []

    def runtime_notes(self, model: Model, decisions: Sequence[Decision]) -> list[str]:
        """Limits of a runtime that the user may never meet."""
        return []

    def notes(self, decisions: Sequence[Decision], request: Request) -> list[str]:
        """For the summary. --strict does not mind them."""
        return []
