"""A vision tower: its tensors held against its config, and what each runtime calls them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from streamq.checkpoints.side_files import LARGEST_CONFIG, read_json_object
from streamq.containers.dtypes import QUANTIZABLE, Shape
from streamq.containers.gguf_values import Value, boolean, f32, f32s, string, u32
from streamq.containers.limits import BadFileError
from streamq.errors import InputError
from streamq.models.config import activation_named, layer_count
from streamq.models.family import Family, ModelConfig, bad_setting
from streamq.models.roles import Role
from streamq.models.weights import BARE_SPECS, Model, Weight

_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_LARGEST_COUNT = 2**31 - 1


class Tower:
    """Tensors are asked for by mlx-vlm's names, to which `renames` leads from the source's."""

    def __init__(
        self, model: Model, defaults: dict[str, Any], renames: Mapping[str, str], for_gguf: bool
    ) -> None:
        assert model.config
        self.model, self.text, self.for_gguf = model, model.config, for_gguf
        given = model.checkpoint.config or {}
        stated = {key: value for key, value in given["vision_config"].items() if value is not None}
        self.config = ModelConfig(defaults | stated, Family("", {}), self.text.path)
        self.outer = ModelConfig(given, Family("", {}), self.text.path)
        self._stored = {}
        for name in model.dropped:
            bare = name.removeprefix("model.")
            if prefix := next(filter(bare.startswith, renames), None):
                own = renames[prefix] + bare.removeprefix(prefix)
                self._stored[own] = model.checkpoint.tensors[name]
        self.mlx: dict[str, Weight] = {}
        self.gguf: dict[str, list[Weight]] = {}
        self.keys: dict[str, Value] = {}  # Of the GGUF file.
        self.files: set[str] = set()  # The side files that those come from.
        self.in_mlx_lm = True  # Whether it loads the folder too, and skips the tower.
        self.needs_own_head = False  # In mlx-vlm, even where it is tied.
        self.warnings: list[str] = []
        self.mlx_text: dict[str, Any] = {}  # What mlx-vlm needs in text_config beside mlx-lm.
        self.mlx_text_name: Callable[[str], str] = "language_model.{}".format

    @property
    def is_present(self) -> bool:
        return bool(self._stored)

    def layers(self, key: str = "num_hidden_layers") -> range:
        return range(layer_count({"num_hidden_layers": self.config.count(key)}, self.config.path))

    def skip(self, prefix: str) -> None:
        """Tensors that no runtime reads."""
        self._stored = {n: own for n, own in self._stored.items() if not n.startswith(prefix)}

    def tensor(self, name: str, gguf: str, *shape: int, role: Role = Role.PARAMETER) -> Weight:
        if not (stored := self._stored.pop(name, None)):
            raise InputError(f"it lacks {name}")
        if stored.shape != shape or stored.dtype not in QUANTIZABLE:
            raise InputError(f"{stored.name} is {list(stored.shape)}, not {list(shape)} floats")
        weight = self.mlx[name] = Weight(BARE_SPECS[role], stored, shape)
        self.gguf[gguf] = [weight]
        return weight

    def linear(self, name: str, gguf: str, rows: int, columns: int, bias: bool = True) -> Weight:
        weight = self.tensor(f"{name}.weight", f"{gguf}.weight", rows, columns, role=Role.TOWER)
        if bias:
            self.tensor(f"{name}.bias", f"{gguf}.bias", rows, role=Role.BIAS)
        return weight

    def norm(self, name: str, gguf: str, size: int, bias: bool = True) -> Weight:
        weight = self.tensor(f"{name}.weight", f"{gguf}.weight", size, role=Role.NORM)
        if bias:
            self.tensor(f"{name}.bias", f"{gguf}.bias", size, role=Role.BIAS)
        return weight

    def patches(self, name: str, *shape: int, bias: bool = True) -> Weight:
        """The convolution that embeds them. MLX has its channels last."""
        weight = self.tensor(f"{name}.weight", "v.patch_embd.weight", *shape)
        self.mlx[f"{name}.weight"] = permuted(weight, shape, (0, *range(2, len(shape)), 1))
        if bias:
            self.tensor(f"{name}.bias", "v.patch_embd.bias", shape[0], role=Role.BIAS)
        return weight

    def refuse_leftovers(self) -> None:
        if self._stored:
            raise InputError(f"its config has no place for {min(self._stored)}")

    def require(self, key: str, value: object) -> None:
        if activation_named(found := self.config.values.get(key)) != activation_named(value):
            raise InputError(f"it has {key} = {found!r:.60}")

    def put(self, **counts: int) -> None:
        """Under clip.vision, with a dot for each two underscores."""
        for key, count in counts.items():
            if count > _LARGEST_COUNT:
                raise InputError(f"its {key} is {count}")
            self.keys[f"clip.vision.{key.replace('__', '.')}"] = u32(count)

    def describe(self, projector: str, heads: int, epsilon: float, act: str = "gelu") -> None:
        """The keys that every projector has, beside its sizes."""
        self.keys |= {
            "clip.has_vision_encoder": boolean(True),
            "clip.projector_type": string(projector),
            f"clip.use_{act}": boolean(True),
            "clip.vision.attention.layer_norm_epsilon": f32(epsilon),
        }
        self.put(projection_dim=self.text.count("hidden_size"), attention__head_count=heads)

    def processor(self, mean: float | None = None, deviation: float | None = None) -> ModelConfig:
        """The settings for preparing an image, whose normalization it adds to the keys."""
        checkpoint = self.model.checkpoint
        values: dict[str, Any] = {}
        for name in (name for name in _PROCESSORS if name in checkpoint.side_files):
            size = checkpoint.side_files[name].size
            try:
                own = read_json_object(checkpoint.source.folder, name, size, LARGEST_CONFIG)
            except BadFileError as error:
                raise InputError(f"{name}: {error}") from None
            nested = own.get("image_processor") or own.get("media_proc_cfg")
            values |= own | (nested if isinstance(nested, dict) else {})
            self.files.add(name)
        config = ModelConfig(values, Family("", {}), _PROCESSORS[0])
        for key, usual in {"image_mean": mean, "image_std": deviation}.items():
            listed = values.get(key, None if usual is None else [usual] * 3)
            if not isinstance(listed, list) or len(listed) != 3:
                raise bad_setting(config.path, key, listed, "three numbers")
            each = (config.real(key, {key: own}, default=0) for own in listed)
            self.keys[f"clip.vision.{key}"] = f32s(each)
        return config


def permuted(weight: Weight, shape: Shape, axes: Sequence[int]) -> Weight:
    """Seen in `shape`, and then with its axes in this order."""
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return replace(
        weight, shape=tuple(shape[a] for a in axes), strides=tuple(steps[a] for a in axes)
    )
