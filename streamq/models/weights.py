"""A model as logical weights: one matrix for each expert, however the source stores them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.cuts import Cut, Formula, cut_of
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.codecs.codec import Codec
from streamq.containers.dtypes import Bytes, Floats, Shape, widen
from streamq.containers.folder import Folder
from streamq.containers.safetensors_file import StoredTensor
from streamq.models.family import ModelConfig, WeightSpec
from streamq.models.roles import Role, conventional_role

_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.([0-9]{1,9})\.")
BARE_SPECS = {role: WeightSpec(role) for role in Role}  # For weights that no family describes.


class Weight(msgspec.Struct, gc=False):
    spec: WeightSpec
    stored: StoredTensor
    shape: Shape
    start: int = 0  # Its first element within `stored`.
    layer: int | None = None
    expert: int | None = None
    twin: StoredTensor | None = None  # A tensor that is dropped because it should equal this one.
    strides: Shape | None = None  # In elements of `stored`, where the weight is not contiguous.
    add: float = 0.0  # Added to each value, for runtimes that store norms shifted.
    # Where its rows or columns are reordered by head, the finer shape that `strides` goes with.
    by_head: Shape | None = None
    formula: Formula | None = None
    is_copy: bool = False  # Of values that another weight accounts for in the source.
    whole: int | None = None  # The `start` of the weight of which this is a block of rows.

    @property
    def dtype(self) -> str:
        return self.formula.dtype if self.formula else self.stored.dtype

    def blocks(self, height: int, order: Iterable[int]) -> list["Weight"]:
        """Some of its blocks of `height` rows, by their numbers."""
        assert self.strides is None
        shape = (height, *self.shape[1:])
        starts = (self.start + number * math.prod(shape) for number in order)
        return [replace(self, shape=shape, start=start, whole=self.start) for start in starts]

    def with_tiled_columns(self, groups: int, head_size: int) -> "Weight":
        """The first head of every group, then the second of every group, and so on."""
        assert self.strides is None
        rows, width = self.shape
        by_head = (rows, width // (groups * head_size), groups, head_size)
        return replace(self, by_head=by_head, strides=(width, head_size, width // groups, 1))

    @property
    def column_order(self) -> NDArray[np.intp] | None:
        """Where each column lies in the source, if they are reordered."""
        if not (self.by_head and self.strides) or self.by_head[-1] == self.shape[-1]:
            return None
        if len(self.shape) < 2:
            return None
        places = np.indices(self.by_head[1:]).reshape(len(self.by_head) - 1, -1)
        order: NDArray[np.intp] = np.array(self.strides[1:]) @ places
        return order

    def with_paired_rows(self, head_size: int) -> "Weight":
        """Each head's two halves interleaved, for a runtime whose rope turns adjacent rows."""
        assert self.strides is None
        rows, *rest = self.shape
        width, half = math.prod(rest), head_size // 2
        return replace(
            self,
            by_head=(rows // head_size, half, 2, *rest),
            strides=(head_size * width, width, half * width, *[1] * len(rest)),
        )

    @property
    def source_bits(self) -> float:
        """What each value takes in the source, scales included."""
        return 8 * self.stored.size / max(1, math.prod(self.stored.shape))

    @property
    def source_bytes(self) -> int:
        return round(math.prod(self.shape) * self.source_bits / 8)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.stored, PackedTensor) and self.stored.packing.quantizes

    @property
    def lossless_codec(self) -> Codec | None:
        """Codes can be repacked only if the weight is made of whole rows of its tensor."""
        stored = self.stored
        if not isinstance(stored, PackedTensor) or self.add or self.formula:
            return None
        *steps, last_step = self.strides or (1,)
        width = stored.shape[-1]
        if (
            last_step != 1
            or self.shape[-1] != width
            or any(n % width for n in (self.start, *steps))
        ):
            return None
        return stored.packing.lossless_codec(stored)

    @property
    def repacked_dtype(self) -> str:
        stored = self.stored
        return (
            stored.packing.repacked_dtype(stored)
            if isinstance(stored, PackedTensor)
            else stored.dtype
        )

    def cuts(self, run: range) -> tuple[Cut, ...]:
        """Of these elements, and of the twin's if there is one.

        Reordered heads are cut whole, as they are in every piece.
        """
        if self.by_head:
            head = math.prod(self.by_head[1:])
            run = range(run.start // head * head, -(-run.stop // head) * head)
        cuts = tuple(
            cut_of(stored, self.start, self.by_head or self.shape, self.strides, self.add, run)
            for stored in (self.stored, self.twin)
            if stored
        )
        return tuple(replace(cut, formula=self.formula) for cut in cuts) if self.formula else cuts


class TargetTensor(msgspec.Struct, frozen=True, dict=True):
    """A tensor as the runtime sees it: one weight, a layer's experts stacked, or blocks of rows."""

    name: str
    weights: list[Weight]
    stacked: bool = False
    refusal: str | None = None  # Why the runtime can take it only unquantized.
    halves: int = 1  # With 2, the weights pair up: each expert's rows are those of two.
    same_as: str | None = None  # A tensor whose bytes it must repeat.
    in_tower: bool = False  # Of vision, which a family's presets and rules do not mean.

    @cached_property
    def source_codec(self) -> Codec | None:
        """The codec that holds a quantized source's codes without loss, if there is one."""
        if not self.weights[0].is_quantized:
            return None
        forms = {(weight.lossless_codec, weight.repacked_dtype) for weight in self.weights}
        return forms.pop()[0] if len(forms) == 1 else None

    @property
    def role(self) -> Role:
        return self.weights[0].spec.role

    @property
    def dtype(self) -> str:
        return self.weights[0].dtype

    @property
    def shape(self) -> Shape:
        each = self.weights[0].shape
        if not self.stacked:
            return each if len(self.weights) == 1 else (len(self.weights) * each[0], *each[1:])
        return (len(self.weights) // self.halves, self.halves * each[0], *each[1:])


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    weights: list[Weight]
    dropped: dict[str, str]  # From a source tensor's name to the reason.
    config: ModelConfig | None = None
    notes: tuple[str, ...] = ()  # Warnings for the user.

    @property
    def family_name(self) -> str | None:
        return self.config.family.name if self.config else None


def layer_in(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def as_plain_tensors(checkpoint: Checkpoint) -> Model:
    """Each tensor as one weight, with no family to say more."""
    weights = [
        Weight(BARE_SPECS[conventional_role(name)], stored, stored.shape, layer=layer_in(name))
        for name, stored in checkpoint.tensors.items()
    ]
    return Model(checkpoint, weights, {})


class WeightValues(Protocol):
    def __call__(self, weight: Weight, rows: range | None = None) -> Floats:
        """In the weight's shape, or those `rows` of its first axis. It may be read-only."""


def read_stored(folder: Folder, weight: Weight, rows: range | None = None) -> Bytes:
    """The flat values in the stored tensor's dtype, as the source means them: without `add`."""
    assert not weight.by_head
    width = math.prod(weight.shape[1:])
    run = range(math.prod(weight.shape))
    if rows is not None:
        run = range(rows.start * width, rows.stop * width)
    cut = cut_of(weight.stored, weight.start, weight.shape, weight.strides, 0.0, run)
    return cut.values([folder.read(span) for span in cut.spans()])


def read_values(folder: Folder, weight: Weight, rows: range | None = None) -> Floats:
    """With `folder` bound, this is the source's `WeightValues`."""
    values = widen(read_stored(folder, weight, rows), weight.stored.dtype)
    return values.reshape(weight.shape if rows is None else (len(rows), *weight.shape[1:]))
