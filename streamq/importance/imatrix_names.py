"""Where each weight's importance lies in an imatrix. Every target uses llama.cpp's names."""

import math
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from streamq.errors import InputError
from streamq.families.gguf_architecture import architecture_of
from streamq.families.quirks import quirks
from streamq.models.gguf_model import USUAL_NAMES
from streamq.models.roles import Role
from streamq.models.weights import Model, Weight
from streamq.recipes.uniform import is_never_a_matrix

_IN_LAYER = re.compile(r"^.*?\.\d+\.|\.weight$")
# Within a layer, each group reads one input. They are llama.cpp's names, then the keys and the
# modules by which `_names` calls the same weights where a family has no GGUF layout.
_SAME_INPUT = [
    group.split()
    for group in (
        "attn_q attn_k attn_v attn_qkv attn_qkv_gate attn_gate attn_q_a attn_kv_a_mqa attn_kv "
        "ssm_alpha ssm_beta ssm_ba ssm_beta_alpha indexer.attn_k indexer.proj "
        "attn_compressor_kv attn_compressor_gate indexer_compressor_kv indexer_compressor_gate "
        "attention_q_a attention_kv attention_gate compressor_kv compressor_gate index_weights "
        "index_compressor_kv index_compressor_gate mixer_qkv mixer_z mixer_a mixer_b "
        "self_attn.q_a_proj self_attn.kv_a_proj_with_mqa "
        "linear_attn.in_proj_qkvz linear_attn.in_proj_ba",
        "attn_q_b indexer.attn_q_b",
        "ffn_gate ffn_up",
        "ffn_gate_exps ffn_up_exps ffn_gate_up_exps",
        "ffn_gate_shexp ffn_up_shexp ffn_gate_inp_shexp ffn_gate_inp",
    )
]
_ENTRY = re.compile(r"(blk\.\d+\.)(.+)\.weight")


class ImatrixSlot(NamedTuple):
    """The entry `name` has a row of `columns` values for each of its `matrices`."""

    name: str
    first: int  # The weight's own row; a weight with three axes has several.
    matrices: int
    columns: int


class ImatrixNames:
    """Of a model that a family or the generic rules have recognized."""

    def __init__(self, model: Model) -> None:
        self.weights = _slots(model)
        self._by_place = {_place_of(weight): slot for weight, slot in self.weights}
        # However a fused gate and up are cut, the parts have one input.
        self._by_expert: dict[tuple[str, int | None, int], ImatrixSlot] = {
            (name, weight.expert, step): slot
            for weight, slot in self.weights
            if weight.spec.half is not None
            for name, _, step in [_place_of(weight)]
            if weight.expert is not None
        }

    def slot_of(self, weight: Weight) -> ImatrixSlot | None:
        """For a weight of the same checkpoint, however its target reads it."""
        name, _, step = place = _place_of(weight)
        slot = self._by_place.get(place) or self._by_expert.get((name, weight.expert, step))
        if not slot or weight.shape[-1:] != (slot.columns,):
            return None
        return slot if slot.first + math.prod(weight.shape[:-2]) <= slot.matrices else None


def with_same_input(entry: str) -> list[str]:
    """The entries of the weights that read what this one reads."""
    if not (match := _ENTRY.fullmatch(entry)):
        return []
    groups = (group for group in _SAME_INPUT if match[2] in group)
    return [f"{match[1]}{name}.weight" for group in groups for name in group]


def _place_of(weight: Weight) -> tuple[str, int, int]:
    """With the step between columns, since a square matrix may be read either way round."""
    start = weight.start if weight.whole is None else weight.whole
    return weight.stored.name, start, (weight.strides or (1,))[-1]


def _slots(model: Model) -> list[tuple[Weight, ImatrixSlot]]:
    assert model.config
    keys = {id(spec): key for key, spec in model.config.specs.items()}
    matrices = [
        (weight, keys.get(id(weight.spec)) or _IN_LAYER.sub("", weight.spec.names[0]))
        for weight in model.weights
        if len(weight.shape) > 1 and not is_never_a_matrix(weight.spec.role)
    ]
    roles = {key: weight.spec.role for weight, key in matrices}
    names = {key: f"{key}.weight" for key in roles} | _names(model, roles)
    named = [
        (weight, names[key] if weight.layer is None else f"blk.{weight.layer}.{names[key]}")
        for weight, key in matrices
    ]
    counts = {name: (w.expert or 0) + math.prod(w.shape[:-2]) for w, name in named}  # The last's.
    return [(w, ImatrixSlot(name, w.expert or 0, counts[name], w.shape[-1])) for w, name in named]


def _names(model: Model, roles: dict[str, Role]) -> dict[str, str]:
    # Where llama.cpp's converter reorders the columns, its entry and ours must not share a name.
    reordered = quirks().llama_cpp.reordered_columns.get(model.family_name or "", "")
    if not model.checkpoint.has_first_families:
        with suppress(InputError):
            return architecture_of(model).tensors | {reordered: f"{reordered}.weight"}
    # With no GGUF layout, go by role; where several kinds of weight share one, by their keys.
    kinds = Counter(roles.values())
    usual = {key for key, role in roles.items() if key == role or kinds[role] == 1}
    usual.discard(reordered)
    return {
        key: f"{USUAL_NAMES.get(role, key) if key in usual else key}.weight"
        for key, role in roles.items()
    }
