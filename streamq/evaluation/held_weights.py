"""Where each kind of output holds a weight of the source, and how to get its layout back."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.cuts import Formula
from streamq.checkpoints.gguf import ARCHITECTURE
from streamq.containers.dtypes import Floats, Shape
from streamq.containers.folder import Folder
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError
from streamq.families.matching import place, stored_forms
from streamq.families.quirks import has_unshifted_norms
from streamq.models.family import ModelConfig
from streamq.models.roles import NUMBERED_NAMES
from streamq.models.weights import Model, TargetTensor, Weight, read_values
from streamq.targets.gguf.conversion import convert

Key = tuple[str, int | None, int | None]
_EXPERTS = re.compile(r"\.(?:experts|input_linear|output_linear)\.|(?<=\.moe)\.")
_PROJECTION = re.compile(r"(gate|up|down)(?=_proj|$)")


class MisfitError(Exception):
    """The output lacks a weight, or has it in another shape."""


def key_of(weight: Weight) -> Key:
    return weight.spec.mlx_name, weight.layer, weight.expert


def with_shape(stored: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    if stored.shape != shape:
        raise MisfitError(f"{stored.name} is {list(stored.shape)}, not {list(shape)}")
    return stored


@dataclass(frozen=True, slots=True)
class HeldWeight:
    """One or more of the output's weights, whose rows follow one another."""

    held: tuple[Weight, ...]
    added: float = 0.0  # What the output's values have on top of the source's.
    # From the source's row numbers to those of `held`, where they differ.
    row_order: Callable[[np.ndarray], np.ndarray] | None = None
    column_order: np.ndarray | None = None  # From the columns of `held` to the source's.
    formula: Formula | None = None
    height: int | None = None  # If that is not the height of each of `held`.
    scale: Weight | None = None  # One number, by which llama.cpp multiplies the results.

    def read(self, folder: Folder, rows: range | None) -> Floats:
        if self.row_order is None:
            values = read_values(folder, self.held[0], rows)
        else:
            rows = range(self.height or self.held[0].shape[0]) if rows is None else rows
            values = self._gather(folder, self.row_order(np.arange(rows.start, rows.stop)))
        if self.column_order is not None:
            values = values[:, np.argsort(self.column_order)]
        if self.scale:
            values = values * read_values(folder, self.scale)
        if self.formula:
            values = self.formula.undone(values)
        return values - np.float32(self.added) if self.added else values

    def _gather(self, folder: Folder, wanted: np.ndarray) -> Floats:
        height, *rest = self.held[0].shape
        values = np.empty((len(wanted), *rest), np.float32)
        for number, weight in enumerate(self.held):
            chosen = wanted // height == number
            if (own := wanted[chosen] % height).size:
                first = int(own.min())
                window = read_values(folder, weight, range(first, int(own.max()) + 1))
                values[chosen] = window[own - first]
        return values


Finder = Callable[[Weight], HeldWeight]


def gguf_finder(output: Checkpoint, model: Model) -> Finder:
    """A GGUF file holds each weight where our own GGUF target puts it."""
    assert output.gguf_metadata
    converted = convert(model)
    if (found := output.gguf_metadata[ARCHITECTURE].value) != converted.architecture:
        raise MisfitError(f"its architecture is {found!r:.60}, not {converted.architecture!r}")
    arranged, ours = defaultdict(list), {tensor.name for tensor in converted.tensors}
    for tensor in converted.tensors:
        for number, part in enumerate(tensor.weights):
            arranged[key_of(part)].append((part, tensor, number))

    def held(part: Weight, tensor: TargetTensor, number: int, row: Shape) -> Weight:
        if not (stored := output.tensors.get(tensor.name)):
            raise MisfitError(f"{tensor.name} is missing")
        size = math.prod(part.shape)
        shape = (size // math.prod(row), *row)
        return Weight(part.spec, with_shape(stored, tensor.shape), shape, number * size)

    def scale_of(weight: Weight, name: str) -> Weight | None:
        """NVFP4 and FP8 tensors have one for each matrix, and keep it if they are encoded anew."""
        own = f"{name.removesuffix('.weight')}.scale"
        if own in ours or not name.endswith(".weight") or not (stored := output.tensors.get(own)):
            return None
        count = 1 if weight.expert is None else model.config.experts if model.config else 0
        return Weight(weight.spec, with_shape(stored, (count,)), (1,), weight.expert or 0)

    def find(weight: Weight) -> HeldWeight:
        places = sorted(arranged[key_of(weight)], key=lambda place: place[0].start)
        if not places:
            raise InputError(
                f"{output.source.locate()}: a GGUF holds {weight.stored.name} in no tensor of its "
                "own, so `eval` cannot read it back. Measure this file with llama-perplexity."
            )
        blocks, part = tuple(held(*place, weight.shape[1:]) for place in places), places[0][0]
        order: Callable[[np.ndarray], np.ndarray] | None = np.asarray if len(blocks) > 1 else None
        if part.by_head and part.column_order is None:
            order = functools.partial(_paired, part.by_head[1])
        height, scale = weight.shape[0], scale_of(weight, places[0][1].name)
        return HeldWeight(blocks, part.add, order, part.column_order, part.formula, height, scale)

    return find


def _paired(half: int, rows: np.ndarray) -> np.ndarray:
    """llama.cpp interleaves the two halves of each head."""
    head, within = np.divmod(rows, 2 * half)
    paired: np.ndarray = head * 2 * half + within % half * 2 + within // half
    return paired


def mlx_finder(output: Checkpoint, config: ModelConfig) -> Finder:
    """An MLX or JANG folder holds each weight as the family describes it, with experts stacked."""
    family = config.family
    tensors = {family.renamed(name): stored for name, stored in output.tensors.items()}
    is_shifted = not has_unshifted_norms(output)

    def find(weight: Weight) -> HeldWeight:
        spec, expert = weight.spec, weight.expert
        names = [
            family.renamed(family.mlx.prefix + config.name_of(name, weight.layer))
            for name in (spec.mlx_name, spec.jang or spec.mlx_name)
        ]
        if not (stored := tensors.get(names[0]) or tensors.get(names[1])):
            raise MisfitError(f"{names[0]} is missing")
        # Generic rules do not know how many experts there are.
        count = config.experts or max((expert or 0) + 1, *stored.shape[:1], 1)
        with_shape(stored, weight.shape if expert is None else (count, *weight.shape))
        held = Weight(spec, stored, weight.shape, (expert or 0) * math.prod(weight.shape))
        return HeldWeight((held,), weight.add - (0.0 if is_shifted else spec.add))

    return find


class ModuleFinder:
    """A checkpoint for transformers has any of the family's names, and its experts may be cut out
    of their fused tensors."""

    def __init__(self, output: Checkpoint, model: Model) -> None:
        assert model.config
        self.config, self.family = model.config, model.config.family
        self.tensors = {self.family.renamed(n): stored for n, stored in output.tensors.items()}
        self.shares_names = not model.checkpoint.is_mlx

    def __call__(self, weight: Weight) -> HeldWeight:
        added = weight.add - weight.spec.add
        own_name = self.family.renamed(weight.stored.name)
        if self.shares_names and (stored := self.tensors.get(own_name)):
            held = replace(weight, stored=with_shape(stored, weight.stored.shape))
            return HeldWeight((held,), added)
        if other := self._in_another_form(weight):
            return HeldWeight((other,), added)
        if weight.expert is not None and (cut := self._cut_out(weight, own_name)):
            return cut
        raise MisfitError(f"{own_name} is missing")

    def _in_another_form(self, weight: Weight) -> Weight | None:
        spec, layer, expert = weight.spec, weight.layer, weight.expert
        if not self.family.weights:  # Generic rules know no other names.
            return None
        for template, form in stored_forms(self.family, spec, is_mlx=False).items():
            if stored := self.tensors.get(self.config.name_of(template, layer, expert)):
                found = place(self.config, replace(spec, half=form.half), form.spelling, layer)
                start = found.start + (expert or 0) * (found.expert_stride or 0)
                with_shape(stored, found.stored_shape)
                return Weight(spec, stored, found.shape, start, strides=found.strides)
        return None

    def _cut_out(self, weight: Weight, own_name: str) -> HeldWeight | None:
        spec = weight.spec
        if not (match := _PROJECTION.search(spec.role.value) or _PROJECTION.search(spec.mlx_name)):
            return None
        kinds = ("gate", "up") if spec.interleaved else (match[1],)
        held = [next(self._linear_layers(weight, own_name, kind), None) for kind in kinds]
        if None in held:
            return None
        # An interleaved tensor is cut in halves like any other, so each holds rows of both.
        order = (lambda rows: 2 * rows + spec.half) if spec.interleaved else None
        return HeldWeight(tuple(filter(None, held)), row_order=order)

    def _linear_layers(self, weight: Weight, own_name: str, kind: str) -> Iterator[Weight]:
        spec = weight.spec
        others = (self.config.name_of(n, weight.layer, 0) for n in (*spec.names, *spec.fused))
        ending = "weight" if len(weight.shape) > 1 else "bias"
        for name in (own_name, *others):
            for module in (f"{kind}_proj", NUMBERED_NAMES[f"{kind}_proj"]):
                cut = f"{_EXPERTS.split(name)[0]}.experts.{weight.expert}.{module}.{ending}"
                if stored := self.tensors.get(cut):
                    yield Weight(spec, with_shape(stored, weight.shape), weight.shape)
