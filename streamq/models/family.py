"""A family, and a config as it reads it. docs/reference/family-files.md describes the keys."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import msgspec

from streamq.checkpoints.name_search import BadRegexError, NameSearch
from streamq.checkpoints.side_files import CONFIG
from streamq.containers.dtypes import Shape
from streamq.errors import InputError
from streamq.models.roles import Role

_LARGEST_COUNT = 2**40
_SMALLEST_REAL, _LARGEST_REAL = 1e-30, 1e30  # Well inside float32.


class WeightSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One kind of weight. Names may hold {layer} and {expert}."""

    role: Role
    names: tuple[str, ...] = ()
    shape: tuple[str, ...] = ()  # Each dimension is a product of numbers and config keys.
    fused: tuple[str, ...] = ()  # Tensors that hold this weight for all experts.
    half: Literal[0, 1] | None = None  # Its half of each expert's rows in a fused tensor,
    interleaved: bool = False  # or its even or odd rows.
    transposed: tuple[str, ...] = ()  # Those of `fused` that store each expert as [in, out].
    either_way: bool = False  # Whether those may also be [out, in], as their shape then shows.
    half_of: dict[str, Literal[0, 1]] = {}  # Where only other tensors than `fused` hold two halves.
    view: str | None = None  # Or the family's logic says where it lies in its tensor.
    add: float = 0.0  # What mlx-lm's model needs added to it.
    layers: Literal["all", "dense", "sparse"] = "all"
    only_if: str | None = None  # The weight exists only if this config key is true,
    unless: str | None = None  # or only if this one is false,
    optional: bool = False  # or a checkpoint may just lack it.
    mlx: str | None = None  # Its name in mlx-lm, where that is not the first of `names`.
    jang: str | None = None  # Its name in folders from JANG's converter, where that is not `mlx`.
    # The module of the runtime's model that it goes into on loading, where that has another name.
    # Weights that go into the same one need one codec.
    mlx_module: str | None = None
    padded: bool = False  # Whether a checkpoint may store this vector longer than it is.
    raw: bool = False  # Whether mlx-lm has no quantized form of it.

    @property
    def per_layer(self) -> bool:
        return "{layer}" in (self.names + self.fused)[0]

    @property
    def per_expert(self) -> bool:
        return bool(self.fused) or "{expert}" in self.names[0]

    @property
    def mlx_name(self) -> str:
        return self.mlx or self.names[0]


class MlxLimits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Config values that mlx-lm's model of the family takes for granted."""

    assumes: dict[str, Any] = {}  # With any other value it loads, and computes something else.
    requires: dict[str, Any] = {}  # With any other value it does not load.
    derives_head_dim: bool = False
    # Whether it has the source's sliding windows, none, or those that layer_types lists.
    windows: Literal["own", "none", "listed"] = "own"
    rope_kinds: tuple[str, ...] = ()  # Of scaling, if it loads with only some.
    folds_rope: bool = False  # It reads rope_parameters, not rope_scaling.
    has_yarn_magnitude: bool = True
    prefix: str = ""  # Before every name.
    runtime: str = "mlx-lm 0.32"


class ModelType(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How transformers reads the configs of a model_type. It is empty for one that it lacks."""

    text_type: str | None = None  # Of a wrapper's language model.
    defaults: dict[str, Any] = {}  # A family's own come first.
    aliases: dict[str, str] = {}  # Other names of those keys.
    # Without layer_types, the layers that slide: all, those from max_window_layers up, or all but
    # the last in each period of this length.
    windows: Literal["all", "upper"] | int | None = None
    reads_layer_types: bool = False
    rope_by_layer_type: bool = False
    rope_kinds: dict[str, str] = {}  # Older names of a rope_type.
    in_mlx: bool = False
    mlx_needs: tuple[str, ...] = ()  # mlx-lm has another default for these keys, or none.
    mlx_ignores: tuple[str, ...] = ()  # It computes as with transformers' default.


class View(NamedTuple):
    """Where a weight lies in a stored tensor, in elements."""

    stored_shape: Shape
    start: int = 0
    strides: Shape | None = None


class FamilyLogic:
    """What family.toml cannot say. The config.py beside it subclasses this as `Logic`."""

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)  # It has no state, so a family equals its pickled copy.

    def respell(self, values: dict[str, Any], path: str) -> None:
        """Bring a config into the family's spelling, in place, before defaults are filled in."""

    def derived(self, config: "ModelConfig", layer: int | None) -> dict[str, Any]:
        """Sizes and flags for the specs of one layer, or of none. They override the config's.

        `sparse` says whether the layer has experts.
        """
        return {}

    def prediction_layers(self, config: "ModelConfig") -> int:
        """How many lie under the family's `prediction_prefix`, or else after the other layers."""
        return 0

    def numbered_weights(self, config: "ModelConfig") -> Mapping[str, WeightSpec]:
        """Those whose number depends on the config. Each call must give the same objects."""
        return {}

    def view(self, name: str, config: "ModelConfig") -> View:
        """`config` holds the derived values of the weight's layer."""
        raise NotImplementedError(name)

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        """config.json as the runtime wants it, without the quantization block."""
        return values

    def nearest_in_mlx_lm(self, config: "ModelConfig") -> tuple[dict[str, Any], str] | None:
        """For a model that only mlx-vlm runs: config keys with which mlx-lm does, and the loss.

        A weight that a layer gains by them is a copy from an earlier layer.
        """
        return None

    def check_jang(self, config: "ModelConfig") -> None:
        """Refuse a model that mlx-lm runs, but JANG's loader does not."""


class Family(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    weights: dict[str, WeightSpec]
    model_types: tuple[str, ...] = ()  # Others that mean this family.
    wrappers: tuple[str, ...] = ()  # Those that do, whatever their text_config calls itself.
    defaults: dict[str, Any] = {}  # transformers' values for keys that a config may omit.
    text_keys: tuple[str, ...] = ()  # The text model computes with these, whatever a wrapper has.
    aliases: dict[str, str] = {}  # From another spelling of a config key to the one we use.
    experts: str | None = None  # The config key that counts the experts.
    layer_prefix: str = "model.layers."
    # Multi-token prediction layers that are stored apart, and that a target may keep. The specs
    # see them as layers from num_hidden_layers up.
    prediction_prefix: str | None = None
    prediction_for: tuple[str, ...] = ("jang",)  # The targets whose runtimes use such layers.
    # Whether generic rules once read its model types, and so still do for the jobs of that time.
    was_generic: bool = False
    renames: dict[str, str] = {}  # From another prefix of tensor names to the one in `weights`.
    drop: dict[str, str] = {}  # From a regex over tensor names to the reason.
    mlx: MlxLimits = MlxLimits()
    # The registry fills this in. Its key is one that a user's file may not set.
    logic: FamilyLogic = msgspec.field(default=FamilyLogic(), name="module")

    def why_dropped(self, name: str, search: NameSearch) -> str | None:
        try:
            pattern = search.first(self.drop, name)
        except BadRegexError as error:
            raise InputError(f"The family {self.name}: drop {error}") from None
        return None if pattern is None else self.drop[pattern]

    def renamed(self, name: str) -> str:
        other = next(filter(name.startswith, self.renames), None)
        return name if other is None else self.renames[other] + name.removeprefix(other)


@dataclass(frozen=True)
class ModelConfig:
    """Both spellings of each renamed key are present, and every default is filled in."""

    values: dict[str, Any]
    family: Family
    path: str
    model_type: ModelType = field(default_factory=ModelType)
    implied: frozenset[str] = frozenset()  # Keys of `values` that only the model type supplies.
    overruled: dict[str, Any] = field(default_factory=dict)  # As stated, where `values` differs.
    is_literal: bool = False
    whole: dict[str, Any] = field(default_factory=dict)  # All of config.json, as it stands.
    _layers: dict[int | None, "ModelConfig"] = field(default_factory=dict, compare=False)

    @property
    def stated(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key not in self.implied}

    @property
    def specs(self) -> dict[str, WeightSpec]:
        return {**self.family.weights, **self.family.logic.numbered_weights(self)}

    def literal(self) -> "ModelConfig":
        """Each setting passed on as it is spelled, as in the first jobs that streamq stored."""
        values, implied = self.values | self.overruled, self.implied - {*self.overruled}
        return replace(self, values=values, implied=implied, is_literal=True, _layers={})

    def at(self, layer: int | None) -> "ModelConfig":
        """With the values that the family derives for a layer, or for the model outside them."""
        if layer not in self._layers:
            derived = {
                "sparse": bool(self.family.experts),
                "predicts": layer is not None and layer >= self.layers,
                **self.family.logic.derived(self, layer),
            }
            self._layers[layer] = replace(self, values=self.values | derived, _layers={})
        return self._layers[layer]

    def count(self, key: str) -> int:
        value = int(key) if key.isdecimal() else self.values.get(key)
        if type(value) is not int or not 0 < value < _LARGEST_COUNT:
            raise bad_setting(self.path, key, value, "a positive whole number")
        return value

    def count_or_zero(self, key: str) -> int:
        value = self.values.get(key)
        if type(value) is not int or not 0 <= value < _LARGEST_COUNT:
            raise bad_setting(self.path, key, value, "a whole number, 0 or more")
        return value

    def real(
        self,
        key: str,
        within: Mapping[str, Any] | None = None,
        default: float | None = None,
        layer: int | None = None,
        signed: bool = False,
    ) -> float:
        """A positive number from the config or an object in it. With `layer`, a list will do."""
        value: Any = (self.values if within is None else within).get(key)
        if layer is not None and isinstance(value, list) and layer < len(value):
            value = value[layer]
        if not value and default is not None:
            return default
        least = -_LARGEST_REAL if signed else _SMALLEST_REAL
        if type(value) not in (int, float) or not least <= value <= _LARGEST_REAL:
            raise bad_setting(self.path, key, value, "a positive number")
        return float(value)

    def shape_of(self, spec: WeightSpec, layer: int | None) -> tuple[int, ...]:
        count = self.at(layer).count
        return tuple(math.prod(map(count, size.split("*"))) for size in spec.shape)

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers")

    @property
    def experts(self) -> int:
        """A family that also has dense models derives `has_experts`."""
        if not self.family.experts or not self.at(None).values.get("has_experts", True):
            return 0
        return self.count(self.family.experts)

    def expected_weights(
        self, prediction_layers: int = 0
    ) -> Iterator[tuple[WeightSpec, int | None, int | None]]:
        """Each weight's spec, layer and expert, in the model's own order."""
        specs = self.specs.values()
        for layer in itertools.chain([None], range(self.layers + prediction_layers)):
            for spec in specs:
                if spec.per_layer == (layer is not None) and self.has_weight(spec, layer):
                    experts = range(self.experts) if spec.per_expert else [None]
                    yield from ((spec, layer, expert) for expert in experts)

    def has_weight(self, spec: WeightSpec, layer: int | None) -> bool:
        values = self.at(layer).values
        if spec.only_if and not values.get(spec.only_if):
            return False
        if spec.unless and values.get(spec.unless):
            return False
        return spec.layers in ("all", "sparse" if values["sparse"] else "dense")

    def name_of(self, template: str, layer: int | None, expert: int | None = None) -> str:
        family = self.family
        if family.prediction_prefix and layer is not None and layer >= self.layers:
            template = template.replace(family.layer_prefix, family.prediction_prefix, 1)
            layer -= self.layers
        return template.format(layer=layer, expert=expert)


def bad_setting(path: str, key: str, value: object, wanted: str) -> InputError:
    found = "missing" if value is None else f"{value!r:.60}"
    return InputError(
        f"{path}: {key} is {found}, but must be {wanted}. Restore the model's config."
    )


def beyond_mlx(family: str, setting: str) -> InputError:
    """The refusal of a config that `[mlx] requires` cannot state."""
    return InputError(
        f"{CONFIG}: mlx-lm cannot run {family} with {setting}. Choose another target with --to."
    )
