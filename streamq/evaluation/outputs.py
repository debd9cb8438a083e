"""Any tool's quantized output, read as the weights of the model that it was made from."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.packings.detection import quantization_block
from streamq.containers.dtypes import Floats
from streamq.containers.folder import Folder
from streamq.containers.locations import Location
from streamq.errors import InputError, bulleted
from streamq.evaluation.held_weights import (
    Finder,
    HeldWeight,
    Key,
    MisfitError,
    ModuleFinder,
    gguf_finder,
    key_of,
    mlx_finder,
    with_shape,
)
from streamq.evaluation.output_files import read_output
from streamq.models.config import text_model
from streamq.models.gguf_model import GgufModel
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight, read_values

_SAMPLE = 2**18
_SMALLEST_SAMPLE = 2**10  # Fewer unrelated values can look alike.
_LEAST_COSINE = 0.3  # Two bits keep over 0.8, and unrelated or reordered rows next to nothing.
_HEAD = re.compile(r"(output|(language_model\.)?lm_head)\.weight")
_GGUF_COMPUTED = "rope_"


@dataclass(frozen=True)
class DecodedOutput:
    """A `WeightValues`: it takes the source's weights, and gives them as the output holds them.

    Codes are decoded to float32 with no further rounding, and nothing is kept between calls.
    """

    kind: str
    weight_bytes: int  # Of all its tensors, with their scales, and without headers or tokenizer.
    notes: tuple[str, ...]
    folder: Folder
    places: dict[Key, HeldWeight] = field(repr=False)
    head_places: dict[Key, HeldWeight] = field(repr=False)

    def __call__(self, weight: Weight, rows: range | None = None) -> Floats:
        return self.places[key_of(weight)].read(self.folder, rows)

    def held_as(self, weight: Weight) -> list[Weight]:
        """The output's own weights that give it, in either use."""
        places = (each.get(key_of(weight)) for each in (self.places, self.head_places))
        return [held for place in places if place for held in place.held]

    @property
    def as_head(self) -> "DecodedOutput":
        """For a tied embedding in its use as the head, for which an output may hold a copy."""
        return replace(self, places=self.head_places) if self.head_places else self


def open_output(location: Location, model: Model) -> DecodedOutput:
    """`model` is the source, recognized by its family. No manifest is needed but a zarr store's."""
    output = read_output(location)
    try:
        places = _places(output, model)
        head = _second_copy_for_head(output, model)
    except MisfitError as error:
        raise _not_of(model, output, error.args) from None
    used = {w.stored.name for place in (*places.values(), *head.values()) for w in place.held}
    used |= {place.scale.stored.name for place in places.values() if place.scale}
    decoded = DecodedOutput(
        _kind_of(output),
        sum(tensor.size for tensor in (*output.tensors.values(), *output.unneeded)),
        (*_unsimulated(output), *_unused(output, model, used)),
        output.source.folder,
        places,
        head,
    )
    if problems := list(_unrelated(decoded, model)):
        raise _not_of(model, output, problems)
    return decoded


def _not_of(model: Model, output: Checkpoint, problems: Sequence[str]) -> InputError:
    return InputError(
        f"{output.source.locate()} does not hold the weights of {model.checkpoint.source.locate()}:"
        f"{bulleted(problems, 5)}Give the model that it was made from."
    )


def _finder(output: Checkpoint, model: Model) -> Finder:
    assert model.config
    if output.gguf_metadata:
        return gguf_finder(output, model)
    return mlx_finder(output, model.config) if output.is_mlx else ModuleFinder(output, model)


def _places(output: Checkpoint, model: Model) -> dict[Key, HeldWeight]:
    assert model.config
    find, places, problems = _finder(output, model), {}, []
    if (layers := _layer_count(output)) not in (None, model.config.layers):
        problems.append(f"it has {layers!r:.20} layers, not {model.config.layers}")
    for weight in model.weights:
        try:
            places[key_of(weight)] = find(weight)
        except MisfitError as error:
            problems.append(str(error))
    if problems:
        raise MisfitError(*dict.fromkeys(problems))
    return places


def _second_copy_for_head(output: Checkpoint, model: Model) -> dict[Key, HeldWeight]:
    """A runtime prefers a head to the embedding, even for a model that ties the two."""
    roles = {weight.spec.role: weight for weight in reversed(model.weights)}
    head = next((t for name, t in output.tensors.items() if _HEAD.fullmatch(name)), None)
    is_dropped = output.is_mlx and text_model(output.config or {}).get("tie_word_embeddings", True)
    if Role.HEAD in roles or head is None or is_dropped:
        return {}
    embedding = roles[Role.EMBEDDING]
    stored = with_shape(head, embedding.shape)
    return {key_of(embedding): HeldWeight((Weight(embedding.spec, stored, stored.shape),))}


def _unused(output: Checkpoint, model: Model, used: set[str]) -> Iterator[str]:
    known = used | model.dropped.keys()
    names = [n for n in output.tensors if n not in known and not n.startswith(_GGUF_COMPUTED)]
    if names:
        yield f"{len(names):,} of its tensors, such as {names[0]}, have no place in the text model."


def _unrelated(decoded: DecodedOutput, model: Model) -> Iterator[str]:
    """Shapes do not show another model of the same size, nor a layout that we misread."""
    last_of_each_kind = {weight.spec.mlx_name: weight for weight in model.weights}
    by_shape = {(w.spec.role, w.shape): w for w in last_of_each_kind.values() if len(w.shape) > 1}
    for weight in by_shape.values():
        if math.prod(weight.shape) < _SMALLEST_SAMPLE:
            continue
        height, *rest = weight.shape
        count = min(height, max(1, _SAMPLE // math.prod(rest)))
        rows = range((height - count) // 2, (height + count) // 2)
        source = read_values(model.checkpoint.source.folder, weight, rows).astype(np.float64)
        found = decoded(weight, rows).astype(np.float64)
        with np.errstate(invalid="ignore"):
            sizes = np.linalg.norm(source) * np.linalg.norm(found)
            if np.vdot(source, found) < _LEAST_COSINE * sizes:
                name = decoded.places[key_of(weight)].held[0].stored.name
                yield f"{name} does not resemble the source's {weight.stored.name}"


def _kind_of(output: Checkpoint) -> str:
    if output.gguf_metadata:
        return "GGUF"
    if output.is_mlx:
        return "MLX" if output.jang_config is None else "JANG"
    return str(quantization_block(output.config or {}).get("quant_method", "unquantized"))


def _layer_count(output: Checkpoint) -> object:
    if output.gguf_metadata:
        model = GgufModel(output, [], {}, metadata=output.gguf_metadata)
        return model.count("block_count") - model.count("nextn_predict_layers")
    return text_model(output.config or {}).get("num_hidden_layers")


def _unsimulated(output: Checkpoint) -> Iterator[str]:
    block = quantization_block(output.config or {})
    tables = (block.get(key) for key in ("config_groups", "extra_config"))
    entries = (entry for table in tables if isinstance(table, dict) for entry in table.values())
    if any(map(_quantizes_activations, (block, *entries))):
        yield "Its runtime also quantizes activations, which is not simulated."
    if block.get("kv_cache_scheme"):
        yield "Its runtime also quantizes the KV cache, which is not simulated."


def _quantizes_activations(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    bits = entry.get("act_bits")
    stated = any(map(entry.get, ("input_activations", "output_activations", "activation_scheme")))
    return stated or (type(bits) is int and bits < 16)
