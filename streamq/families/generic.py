"""Reads a model of an unknown family by the names that transformers' decoders usually have."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError
from streamq.families.matching import NoFamilyError
from streamq.families.model_types import mlx_has, model_type_in, with_text_type
from streamq.families.quirks import has_unshifted_norms, quirks
from streamq.families.registry import load_family
from streamq.families.runnable import EXPERT_COUNTS
from streamq.models.attention import layer_kinds
from streamq.models.config import (
    SLIDING,
    full_and_sliding_ropes,
    is_by_layer_type,
    lift_rotary_share,
    periodic_layer_types,
    read_config,
    regular_period,
    text_model,
)
from streamq.models.family import Family, MlxLimits, ModelConfig, WeightSpec, bad_setting
from streamq.models.roles import SPELLED_OUT, Role, conventional_role
from streamq.models.weights import Model, Weight, layer_in

_EXPERT = re.compile(r"(.*)\.experts\.([0-9]{1,9})\.(\w+)\.(weight|bias)")
_FUSED = re.compile(r"(.*)\.experts\.(gate_up_proj|down_proj)(?:\.weight)?")
_ROLES = tuple(
    (re.compile(rf"{pattern}\.weight$"), role)
    for pattern, role in (
        *((rf"\.{x}_proj", Role(f"attention_{x}")) for x in "qkvo"),
        *((rf"\.switch_mlp\.{x}_proj", Role(f"expert_{x}")) for x in ("gate", "up", "down")),
        *((rf"\.shared?_\w+\.{x}_proj", Role(f"shared_{x}")) for x in ("gate", "up", "down")),
        *((rf"\.{x}_proj", Role(f"mlp_{x}")) for x in ("gate", "up", "down")),
        (r"\.gate_up_proj", Role.MLP_GATE),
        (r"(attn|attention)\.(\w+_proj\w*|dense|query_key_value)", Role.ATTENTION_OTHER),
        (r"\.in_proj\w*", Role.MIXER_IN),
        (r"\.out_proj", Role.MIXER_OUT),
        (r"\.(\w+_proj|c_fc|fc[12]|w[123])", Role.LINEAR),
    )
)
_BY_LAYER_TYPE = "its rope differs between layer types in a way that mlx-lm would not follow"


def read_generic(checkpoint: Checkpoint, path: str, misfit: str | None = None) -> Model:
    """`misfit` is why the family of its model type does not read it."""
    reader = _GenericReader(checkpoint, path)
    for stored in checkpoint.tensors.values():
        reader.take(stored)
    weights = list(reader.finish())
    sizes = [(math.prod(weight.shape), weight) for weight in weights]
    unknown = [w for _, w in sizes if w.spec.role is Role.PARAMETER and len(w.shape) > 1]
    if 4 * sum(math.prod(w.shape) for w in unknown) > sum(size for size, _ in sizes):
        raise reader.refusal(
            f"much of it has unconventional names, such as {unknown[0].stored.name}"
        )
    notes = [
        f"streamq does not know the family {reader.config.family.name}, and converts it by generic "
        "rules. That is untested: check the output in its runtime, or give --family."
    ]
    if misfit:
        cause = " ".join(misfit.splitlines()[:2]).replace("   - ", " ")
        notes = [f"{cause} So generic rules convert it. Check the output in its runtime."]
    if not mlx_has(name := reader.config.values["model_type"]):
        runtime = reader.config.family.mlx.runtime
        notes.append(
            f"{runtime} has no model_type {name}, so only a later one can load the output."
        )
    if unknown:
        notes.append(
            f"{len(unknown):,} tensor(s) with unconventional names are left as they are, such as "
            f"{unknown[0].stored.name}."
        )
    if reader.unquantized and (raw := [weight for weight in weights if weight.spec.raw]):
        notes.append(
            f"{len(raw):,} tensor(s) stay unquantized, such as {raw[0].stored.name}: on loading, "
            f"mlx-lm {reader.unquantized.reason}."
        )
    return Model(checkpoint, weights, reader.dropped, reader.config, tuple(notes))


class _GenericReader:
    def __init__(self, checkpoint: Checkpoint, path: str) -> None:
        assert checkpoint.config is not None
        self.path, self.given = path, text_model(with_text_type(checkpoint.config))
        self.model_type = model_type_in(checkpoint.config)
        self.wrapper_ties = bool(checkpoint.config.get("tie_word_embeddings"))
        if not isinstance(name := self.given.get("model_type"), str) or not name.isprintable():
            raise self.refusal("it is not a name")
        if has_unshifted_norms(checkpoint):
            raise self.refusal("it is a JANG folder whose norms still need 1 added")
        outer, inner = str(checkpoint.config.get("model_type")), self.given["model_type"]
        is_converted = checkpoint.is_mlx and outer == inner  # mlx-lm has had its way already.
        mlx = quirks().mlx
        if not is_converted and (cause := mlx.refused.get(outer) or mlx.refused.get(inner)):
            raise self.refusal(cause)
        self.unquantized = mlx.unquantized.get(inner)
        needed = ("hidden_size", "num_hidden_layers", "num_attention_heads")
        if absent := [key for key in needed if key not in self.given | self.model_type.defaults]:
            raise self.refusal(f"it has no {absent[0]}")
        usual = load_family("_decoder")
        limits = self._limits(name)
        self.config = self._config(
            Family(name, {}, renames=usual.renames, drop=usual.drop, mlx=limits)
        )
        if not is_converted:
            self.config = _in_mlx_terms(self.config)
        self.groups: dict[str, list[Weight]] = defaultdict(list)
        self.dropped: dict[str, str] = {}

    def _limits(self, name: str) -> MlxLimits:
        mlx, defaults = quirks().mlx, self.model_type.defaults
        ignored = {key: defaults.get(key, False) for key in self.model_type.mlx_ignores}
        biases = {key: value for key, value in ignored.items() if key.endswith("_bias")}
        assumes = {key: value for key, value in ignored.items() if key not in biases}
        if name in mlx.unscaled_rope:
            assumes["rope_scaling"] = False
        if name in mlx.whole_head_rope:
            assumes["partial_rotary_factor"] = 1
        return MlxLimits(
            assumes,
            biases,
            windows=mlx.windows.get(name, "own"),
            rope_kinds=tuple(mlx.rope_kinds.get(name, ())),
            folds_rope=name in mlx.folded_rope,
        )

    def _config(self, family: Family) -> ModelConfig:
        config = read_config(self._with_lifted_rope(), self.path, family, self.model_type)
        if scaling := config.values["rope_scaling"]:  # Many of mlx-lm's models read only `type`.
            config.values["rope_scaling"] = {"type": scaling.get("rope_type"), **scaling}
        if period_key := quirks().mlx.sliding_period.get(family.name):
            self._spell_period(config, period_key)
        if (count := config.values.get("num_local_experts")) is not None:
            config.values.setdefault("num_experts", count)
        return config

    def _spell_period(self, config: ModelConfig, key: str) -> None:
        """mlx-lm reads it in place of layer_types."""
        kinds, usual = layer_kinds(config), config.values.get(key, self.model_type.windows)
        period = regular_period(kinds, SLIDING)
        fits = (
            type(usual) is int
            and usual > 0
            and kinds == periodic_layer_types(len(kinds), SLIDING, usual)
        )
        if not (period or fits):
            raise self.refusal("its layer_types have no regular full attention")
        is_version_5 = is_by_layer_type(self.given.get("rope_parameters"))
        if not fits or (period and is_version_5 and self.given.get("layer_types")):
            config.values[key] = period

    def _with_lifted_rope(self) -> dict[str, Any]:
        """Moves transformers 5's rope settings to where mlx-lm looks."""
        values, mlx, model_type = dict(self.given), quirks().mlx, self.given["model_type"]
        if is_by_layer_type(values.get("rope_scaling")):
            raise self.refusal(_BY_LAYER_TYPE)
        if is_by_layer_type(values.get("rope_parameters")):
            if model_type in mlx.rope_by_layer_type:
                return values
            theta_key = mlx.sliding_theta.get(model_type)
            lifted = full_and_sliding_ropes(values, theta_key) if theta_key else _only_rope(values)
            if lifted is None:
                raise self.refusal(_BY_LAYER_TYPE)
            values |= lifted
        lift_rotary_share(values)
        return values

    def refusal(self, cause: str) -> InputError:
        return NoFamilyError(
            f"{self.path}: model_type {self.given.get('model_type')!r:.60} is not a family that "
            f"streamq knows, and generic rules do not fit: {cause}. "
            "Describe it with --family, or use `--to safetensors`."
        )

    def take(self, stored: StoredTensor) -> None:
        family = self.config.family
        name = family.renamed(stored.name)
        layer = layer_in(name)
        if reason := next((why for p, why in family.drop.items() if re.search(p, name)), None):
            self.dropped[stored.name] = reason
        elif layer is not None and layer >= self.config.layers:
            if not self.config.values.get("num_nextn_predict_layers"):
                raise self.refusal(f"{stored.name} is beyond num_hidden_layers")
            self.dropped[stored.name] = "a multi-token prediction layer, which is not loaded"
        elif match := _EXPERT.fullmatch(name):
            stacked = f"{match[1]}.switch_mlp.{SPELLED_OUT.get(match[3], match[3])}.{match[4]}"
            self._add(stacked, stored, stored.shape, 0, int(match[2]))
        elif match := _FUSED.fullmatch(name):
            self._take_fused(stored, match[1], match[2])
        else:
            self._add(name, stored, stored.shape, 0, None)

    def _take_fused(self, stored: StoredTensor, block: str, kind: str) -> None:
        names = ("down_proj",) if kind == "down_proj" else ("gate_proj", "up_proj")
        hidden, axis = self.config.count("hidden_size"), 1 if kind == "down_proj" else 2
        if len(stored.shape) != 3 or stored.shape[axis] != hidden or stored.shape[1] % len(names):
            raise self.refusal(f"{stored.name} is not laid out as [experts, out, in]")
        experts, rows, columns = stored.shape
        shape = (rows // len(names), columns)
        for expert in range(experts):
            for half, name in enumerate(names):
                start = (expert * len(names) + half) * math.prod(shape)
                self._add(f"{block}.switch_mlp.{name}.weight", stored, shape, start, expert)

    def _add(
        self,
        name: str,
        stored: StoredTensor,
        shape: tuple[int, ...],
        start: int,
        expert: int | None,
    ) -> None:
        group = self.groups[name]
        spec = group[0].spec if group else self._spec(name, shape)
        group.append(Weight(spec, stored, shape, start, layer_in(name), expert))

    def _spec(self, name: str, shape: tuple[int, ...]) -> WeightSpec:
        template = name.replace("{", "{{").replace("}", "}}")
        raw = bool(self.unquantized and re.search(self.unquantized.pattern, name))
        return WeightSpec(generic_role(name, shape), (template,), raw=raw)

    def finish(self) -> Iterator[Weight]:
        self._settle_head()
        layers = {group[0].layer for group in self.groups.values()}
        absent = next((n for n in range(self.config.layers) if n not in layers), None)
        if absent is not None:
            raise self.refusal(f"it has no tensor under layers.{absent}")
        counts = [self.config.values[key] for key in EXPERT_COUNTS if self.config.values.get(key)]
        for name in sorted(
            self.groups, key=lambda name: (layer_in(name) is not None, layer_in(name), name)
        ):
            group = sorted(self.groups[name], key=lambda weight: weight.expert or 0)
            count = counts[0] if counts and type(counts[0]) is int else len(group)
            expected = [None] if group[0].expert is None else [*range(min(count, len(group) + 1))]
            if [w.expert for w in group] != expected or len({w.shape for w in group}) > 1:
                raise self.refusal(f"the tensors that make {name} are incomplete, or unequal")
            yield from group

    def _settle_head(self) -> None:
        embedding, head = (
            self.groups.get(f"{n}.weight") for n in ("model.embed_tokens", "lm_head")
        )
        if not embedding:
            raise self.refusal("it has no model.embed_tokens")
        values, rows = self.config.values, embedding[0].shape[:1]
        if self.model_type.defaults and rows != (self.config.count("vocab_size"),):
            raise bad_setting(
                self.path,
                "vocab_size",
                values["vocab_size"],
                f"{math.prod(rows)}, as the embedding has",
            )
        if self.wrapper_ties and not head:  # In transformers, the wrapper holds the head.
            values["tie_word_embeddings"] = True
        tied = values.setdefault("tie_word_embeddings", not head)
        if not tied and not head:
            raise self.refusal("it has no lm_head, and tie_word_embeddings is false")
        if tied and head:
            if head[0].shape != embedding[0].shape:
                raise self.refusal("its lm_head is tied to an embedding of another shape")
            embedding[0].twin = self.groups.pop("lm_head.weight")[0].stored
            self.dropped[head[0].stored.name] = "tied to the embedding, which it equals"


def _in_mlx_terms(config: ModelConfig) -> ModelConfig:
    mlx, name, values = quirks().mlx, config.family.name, config.values
    changes: dict[str, Any] = {}
    if name in mlx.other_names:
        changes["model_type"] = mlx.other_names[name]
    if (key := mlx.window_excludes_query.get(name)) and key in values:
        changes[key] = config.count(key) + 1
    overruled = config.overruled | {key: values[key] for key in changes}
    return replace(config, values=values | changes, overruled=overruled, _layers={})


def generic_role(name: str, shape: tuple[int, ...]) -> Role:
    role = conventional_role(name)
    if role is not Role.LINEAR:
        return role
    is_matrix = len(shape) == 2 or (len(shape) == 3 and ".switch_mlp." in name)
    return next((r for pattern, r in _ROLES if is_matrix and pattern.search(name)), Role.PARAMETER)


def _only_rope(values: dict[str, Any]) -> dict[str, Any] | None:
    """The keys to set, if every kind of layer that the model has is given the same rope."""
    sets, kinds = values["rope_parameters"], values.get("layer_types")
    used = [sets.get(str(kind)) for kind in (kinds if kinds and type(kinds) is list else sets)]
    if values.get("rope_scaling") or type(used[0]) is not dict or used.count(used[0]) < len(used):
        return None
    return None if is_by_layer_type(used[0]) else {"rope_parameters": used[0]}
