"""Matches a checkpoint's tensors to its family, and holds them against its config."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator

from streamq.containers.dtypes import QUANTIZABLE
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError, bulleted
from streamq.models.checkpoint import Checkpoint
from streamq.models.config import ModelConfig, read_config
from streamq.models.family import WeightSpec
from streamq.models.roles import Role
from streamq.models.side_files import CONFIG
from streamq.models.weights import Model, Weight

_NUMBER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,8})(?=\.)")
_PLACEHOLDER = re.compile(r"\{\w+\}")
# Multimodal wrappers and bare base models put the same tensors under other prefixes.
_PREFIXES = (
    ("model.language_model.", "model."),
    ("language_model.", ""),
    ("layers.", "model.layers."),
    ("embed_tokens.", "model.embed_tokens."),
    ("norm.", "model.norm."),
)
_MOST_PROBLEMS = 20

_Place = tuple[int, int | None, int | None]  # The spec's identity, the layer and the expert.


def match_family(checkpoint: Checkpoint) -> Model:
    source = checkpoint.source
    if checkpoint.config is None:
        raise InputError(
            f"{source.locate()} has no {CONFIG} beside its weights, and this target needs one. "
            "Put the model's config and tokenizer files there, or use `--to safetensors`."
        )
    matcher = _Matcher(read_config(checkpoint.config, source.folder.locate(CONFIG)))
    for stored in checkpoint.tensors.values():
        matcher.take(stored)
    problems = matcher.problems or list(itertools.islice(matcher.absent(), _MOST_PROBLEMS))
    if problems:
        raise InputError(
            f"{source.locate()} does not match its {CONFIG}, as a {matcher.config.family.name} "
            f"model:{bulleted(problems, _MOST_PROBLEMS)}"
            "Check that the config and all the weight files come from the same model."
        )
    return Model(checkpoint, matcher.weights(), matcher.dropped, matcher.config)


class _Matcher:
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.layers, self.experts = config.layers, config.experts
        self.specs = list(config.family.weights.values())
        self.shapes = {id(spec): config.shape_of(spec) for spec in self.specs}
        self.by_name: dict[str, list[tuple[WeightSpec, bool]]] = defaultdict(list)
        for spec in self.specs:
            for name in spec.names + spec.fused:
                self.by_name[_PLACEHOLDER.sub("#", name)].append((spec, name in spec.fused))
        self.found: dict[_Place, Weight] = {}
        self.dropped: dict[str, str] = {}
        self.problems: list[str] = []
        self.tied_head: StoredTensor | None = None

    def take(self, stored: StoredTensor) -> None:
        name = _usual_name(stored.name)
        numbers = [int(number) for number in _NUMBER.findall(name)]
        layer, expert = [*numbers, None, None][:2]
        candidates = [] if "#" in name else self.by_name.get(_NUMBER.sub("#", name), [])
        if name.startswith("model.layers.") and layer is not None and layer >= self.layers:
            self._take_extra_layer(stored, layer)
        elif not candidates:
            self._take_unknown(stored, name)
        else:
            for spec, fused in candidates:
                self._take_known(stored, spec, fused, layer, expert)

    def _take_extra_layer(self, stored: StoredTensor, layer: int) -> None:
        predictors = self.config.values.get("num_nextn_predict_layers")
        if isinstance(predictors, int) and layer < self.layers + predictors:
            self.dropped[stored.name] = "a multi-token prediction layer, which is not loaded"
        else:
            self.problems.append(f"{stored.name} is beyond num_hidden_layers ({self.layers})")

    def _take_unknown(self, stored: StoredTensor, name: str) -> None:
        for pattern, reason in self.config.family.drop.items():
            if re.search(pattern, name):
                self.dropped[stored.name] = reason
                return
        self.problems.append(f"{stored.name} is not a tensor of this family")

    def _take_known(
        self,
        stored: StoredTensor,
        spec: WeightSpec,
        fused: bool,
        layer: int | None,
        expert: int | None,
    ) -> None:
        shape = self.shapes[id(spec)]
        halves = 1 if spec.half is None else 2
        expected = (self.experts, halves * shape[0], *shape[1:]) if fused else shape
        if stored.shape != expected:
            self.problems.append(f"{stored.name} is {list(stored.shape)}, not {list(expected)}")
        elif stored.dtype not in QUANTIZABLE:
            self.problems.append(f"{stored.name} is {stored.dtype}, not BF16, F16 or F32")
        elif not self.config.has_weight(spec, layer) or (expert or 0) >= max(self.experts, 1):
            if spec.role is Role.HEAD:
                self.tied_head = stored
                self.dropped[stored.name] = "tied to the embedding, which it equals"
            else:
                self.problems.append(f"{stored.name} is present, but the config has no such weight")
        elif fused:
            for number in range(self.experts):
                start = (number * halves + (spec.half or 0)) * math.prod(shape)
                self._add(Weight(spec, stored, shape, start, layer, number))
        else:
            self._add(Weight(spec, stored, shape, 0, layer, expert))

    def _add(self, weight: Weight) -> None:
        earlier = self.found.setdefault((id(weight.spec), weight.layer, weight.expert), weight)
        if earlier is not weight:
            self.problems.append(f"{weight.stored.name} repeats {earlier.stored.name}")

    def absent(self) -> Iterator[str]:
        for spec, layer, expert in self.config.expected_weights():
            if (id(spec), layer, expert) not in self.found and (spec.names or not expert):
                name = (spec.names + spec.fused)[0].format(layer=layer, expert=expert)
                yield f"{name} is missing" + (
                    f", and {spec.unless} is false" if spec.unless else ""
                )

    def weights(self) -> list[Weight]:
        """In the model's own order, so that the output does not depend on the source's shards."""
        weights = [
            self.found[id(spec), layer, expert]
            for spec, layer, expert in self.config.expected_weights()
        ]
        for weight in weights:
            if weight.spec.role is Role.EMBEDDING:
                weight.twin = self.tied_head
        return weights


def _usual_name(name: str) -> str:
    for prefix, usual in _PREFIXES:
        if name.startswith(prefix):
            return usual + name.removeprefix(prefix)
    return name
